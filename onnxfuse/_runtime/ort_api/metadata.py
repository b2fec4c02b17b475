"""What `get_modelmeta` returns."""

from dataclasses import dataclass

import onnx_ir as ir

_NO_VERSION = 2**63 - 1  # what ONNX Runtime reports for a model that states none


@dataclass(frozen=True, kw_only=True)
class ModelMetadata:
    """As ONNX Runtime's class of that name."""

    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


def metadata_of(model: ir.Model) -> ModelMetadata:
    return ModelMetadata(
        producer_name=model.producer_name or "",
        graph_name=model.graph.name or "",
        domain=model.domain or "",
        description=model.doc_string or "",
        graph_description=model.graph.doc_string or "",
        version=_NO_VERSION if model.model_version is None else model.model_version,
        custom_metadata_map=dict(model.metadata_props),
    )
