from onnxfuse._targets.cpu.runtime.thread_choice import ThreadChoice


def runs_alone(shared_seconds, alone_seconds, runs=2000):
    choice, count = ThreadChoice(), 0
    for _ in range(runs):
        count += choice.is_alone
        choice.note(alone_seconds if choice.is_alone else shared_seconds)
    return count / runs


def test_the_quicker_way_is_taken_and_a_long_plan_never_tries_the_other():
    assert runs_alone(90e-6, 40e-6) > 0.99
    assert 0 < runs_alone(90e-6, 170e-6) < 0.01
    assert runs_alone(5e-3, 1e-3) == 0
