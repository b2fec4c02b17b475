"""Which SASS instructions count as a main loop's."""

from benchmarks import sass

MMA = "HGMMA.64x256x16.F32 R24, gdesc[UR4], R24"
WAIT = "SYNCS.PHASECHK.TRANS64.TRYWAIT P0, [UR10], R10"


def main_loop(*lines):
    """A number is a label, and "BRA 1" is a branch to it."""
    listing = "\n".join(
        f".L_x_{x}:" if isinstance(x, int) else f"/*{16 * place:04x}*/ {x} ;" for place, x in enumerate(lines)
    )
    for label in "123":
        listing = listing.replace(f"BRA {label}", f"BRA `(.L_x_{label})")
    loop = sass.main_loop(sass.parse(listing), sass.multiply_adds)
    return " ".join(x.opcode.partition(".")[0] for x in loop.body)


def test_the_retry_of_a_wait_is_left_out():
    spin = (3, "IADD3 R2, R2, 1", WAIT, "@!P0 BRA 3")
    found = main_loop("MOV R1, RZ", 1, WAIT, "@P0 BRA 2", *spin, 2, MMA, "NOP", "@P1 BRA 1", "EXIT")
    assert found == "SYNCS BRA HGMMA BRA"


def test_other_conditional_code_counts():
    rescale = ("FSETP.EQ.AND P0, PT, R1, R2, PT", "@P0 BRA 2", "FMUL R3, R3, R1")
    found = main_loop("MOV R1, RZ", 1, WAIT, *rescale, 2, MMA, "@P1 BRA 1", "EXIT")
    assert found == "SYNCS FSETP BRA FMUL HGMMA BRA"


def test_a_jump_back_from_out_of_line_is_no_loop():
    loop = (1, WAIT, "@!P0 BRA 3", 2, MMA, "@P1 BRA 1")
    found = main_loop("MOV R1, RZ", *loop, MMA, "EXIT", 3, WAIT, "BRA 2", "EXIT")
    assert found == "SYNCS BRA HGMMA BRA"


def test_the_unmasked_of_two_inner_loops_is_the_main_one():
    masked, unmasked = (2, MMA, "FSEL R1, R1, R2, P2", "@P1 BRA 2"), (3, MMA, "@P1 BRA 3")
    assert main_loop("MOV R1, RZ", 1, *masked, *unmasked, "@P3 BRA 1", "EXIT") == "HGMMA BRA"
