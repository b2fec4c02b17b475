"""A folder where a command takes one model."""

from pathlib import Path

from onnxfuse._support.errors import InputError


def require_file(path: Path) -> None:
    if path.is_dir():
        from onnxfuse._graph.io.built import built_models_in, refusal

        raise (
            refusal(path) if built_models_in(path) else InputError(f"{path} is a folder: name an .onnx file")
        )


def built_model_at(path: Path) -> Path | None:
    """`path` if it is a built model, or the one in it if it is a folder from `onnxfuse build`."""
    from onnxfuse._graph.io.built import built_models_in, is_built_file

    if len(found := built_models_in(path)) > 1:
        raise InputError(f"{path} holds {len(found)} built models: name one, such as {found[0]}")
    return found[0] if found else path if is_built_file(path) else None
