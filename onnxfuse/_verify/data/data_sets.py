"""Where the inputs and the expected outputs of one verification come from."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx_ir as ir

from onnxfuse._fusion.format.file_format import is_fused
from onnxfuse._graph.io.built import BUILD_KEY
from onnxfuse._graph.io.load import load_model
from onnxfuse._graph.io.read_file import read_file
from onnxfuse._graph.tracing.example_shapes import Shapes, require_fitting_shapes
from onnxfuse._optimize.calibration_record import calibrated_tolerance
from onnxfuse._report.formats import with_twice_the_error
from onnxfuse._report.render.wording import tolerance_text
from onnxfuse._support.errors import InputError
from onnxfuse._support.locks import cached_property
from onnxfuse._verify.data import golden_data
from onnxfuse._verify.data.array_files import Signature, files_in, names_an_input
from onnxfuse._verify.data.generated_data import GeneratedData
from onnxfuse._verify.data.golden_data import DataSet
from onnxfuse._verify.options import Options
from onnxfuse._verify.reference import (
    Reference,
    input_signature,
    name_like,
    narrow_like,
    signature,
)
from onnxfuse._verify.tolerance import settings_of


def load_original(options: Options, model: ir.Model) -> tuple[ir.Model | None, dict[str, str]]:
    """The `against` model with its inputs and outputs named like `model`'s, and the names that changed."""
    original, renamed = None, {}
    if options.against:
        renamed = name_like(original := load_model(options.against), model)
        narrow_like(original, model)
    if options.record and (is_fused(source := original or model) or BUILD_KEY in source.metadata_props):
        raise InputError("--record takes its outputs from the original, so name that with --against")
    return original, renamed


class DataSets:
    """`original` has its inputs and outputs named like the model's, and `renamed` says which were not."""

    def __init__(
        self,
        path: Path,
        model: ir.Model,
        original: ir.Model | None,
        renamed: dict[str, str],
        options: Options,
        on_step: Callable[[str], None],
    ) -> None:
        self._path, self._model, self._original, self._renamed = path, model, original, renamed
        self._options, self._on_step = options, on_step
        self._places, self._beside = self._find_data_sets()
        # ONNX Runtime could run a built model only on the library that is being checked.
        self._has_reference = original is not None or BUILD_KEY not in model.metadata_props
        self._has_golden_data = self._replaces_outputs = False
        self.not_exercised: list[str] = []
        self.calibrated_to = calibrated_tolerance(model)

    def _find_data_sets(self) -> tuple[list[Path], list[Path]]:
        """The certain data sets, and NumPy's files beside them, which may be anything."""
        options, path = self._options, self._path
        is_generated = bool(options.shapes) or options.seed is not None
        if options.data is not None:
            if is_generated:
                raise InputError("--shape and --seed are for generated inputs, and --data gives others")
            return golden_data.data_sets_named(options.data), []
        for folder in (
            () if is_generated or options.record else (path.parent, (options.against or path).parent)
        ):
            if found := golden_data.data_sets_in(folder):
                return found, golden_data.numpy_data_in(folder)
        return [], []

    @cached_property
    def reference(self) -> Reference:
        path = self._options.against or self._path
        return Reference(self._original or self._model, path, bool(self._renamed))

    def each(self, session: Any, tuned: Iterable[Shapes]) -> Iterator[tuple[DataSet, bool]]:
        """Each data set, and whether its outputs are golden data as opposed to the reference's."""
        options, inputs, outputs = self._options, input_signature(session), signature(session.get_outputs())
        if self._original is not None:
            required = signature(session.get_inputs())
            if extra := [name for name in required if name not in self.reference.inputs]:
                raise InputError(f"{self._path} needs the input {extra[0]!r}, which {options.against} lacks")
            inputs, outputs = self.reference.inputs, self.reference.outputs
        if not self._places and self.calibrated_to and self._original is not None:
            raise InputError(f"{self._path} was calibrated on real inputs, so give some with --data")
        if not self._places and self._has_reference:
            generated = self._generated(options.shapes)
            tolerance = golden_data.read_tolerance(self._path)
            yield from ((replace(x, tolerance=tolerance), False) for x in generated)
            self.not_exercised += generated.unreached
        fitting = [x for x in self._beside if names_an_input(x, inputs)]
        self.not_exercised += (
            f"The NumPy data in {x}, which holds no input of the model."
            for x in self._beside
            if x not in fitting
        )
        yield from (self._stored(place, inputs, outputs) for place in self._places + fitting)
        # A tuned schedule runs only at the shapes that it was timed at.
        for shapes in tuned if options.data is None and not options.shapes else ():
            name = f"generated inputs of the tuned shapes, seed {options.seed or 0}"
            tolerance = golden_data.read_tolerance(self._path)
            yield replace(self._generated(shapes).first, name=name, tolerance=tolerance), False

    def _stored(self, place: Path, inputs: Signature, outputs: Signature) -> tuple[DataSet, bool]:
        is_alone = self._original is None
        stored = golden_data.read_data_set(place, inputs, outputs, self._path, self._renamed, is_alone)
        if self._options.record and stored.outputs and is_alone:
            raise InputError(f"{place} holds outputs, which --record would leave out: give it inputs alone")
        self._replaces_outputs |= not is_alone and bool(stored.outputs or golden_data.holds_outputs(place))
        is_golden = bool(stored.outputs or golden_data.is_onnx_layout(place)) and is_alone
        if is_golden and not self._options.record:
            self._has_golden_data = True
            return stored, True
        return self.reference.on_stored_inputs(stored) if self._has_reference else stored, False

    def _generated(self, shapes: Shapes) -> GeneratedData:
        require_fitting_shapes(self._original or self._model, shapes)
        self._on_step("making up inputs")
        return GeneratedData(self.reference, shapes, self._options.seed or 0)

    def fitted(self, data_set: DataSet, session: Any) -> DataSet:
        tolerance = data_set.tolerance
        if self._is_held_to_calibration:
            tolerance = replace(tolerance, settings=(*settings_of(self.calibrated_to), *tolerance.settings))
        tolerance = tolerance.with_settings(self._options.tolerances)
        own = [*signature(session.get_outputs()), *data_set.outputs]
        if any(x.output not in (None, *own) for x in tolerance.settings):
            # Flags and a data.json may be meant for another model of the same call or folder.
            others = dict.fromkeys([*self._options.others, *files_in(self._path.parent, ".onnx")])
            tolerance.require_known(own, [name for path in others for name in _output_names(path)])
        return replace(data_set, tolerance=tolerance)

    def for_stock_runtime(self, data_set: DataSet) -> DataSet:
        """Calibration proved the device's own rounding, and ONNX Runtime's may fall either side of it."""
        if not self._is_held_to_calibration:
            return data_set
        settings = [*settings_of(with_twice_the_error(self.calibrated_to)), *self._options.tolerances]
        return replace(
            data_set,
            tolerance=replace(data_set.tolerance, settings=(*data_set.tolerance.settings, *settings)),
        )

    @property
    def _is_held_to_calibration(self) -> bool:
        """Its own function bodies are no measure of what calibration has cost."""
        return bool(self.calibrated_to) and (self._original is not None or self._has_golden_data)

    def source(self) -> str:
        limit = f", at the {tolerance_text(self.calibrated_to)} that it was calibrated to"
        return self._source() + limit * (self._is_held_to_calibration and not self._options.tolerances)

    def _source(self) -> str:
        if self._has_golden_data:
            return "golden data"
        if self._original is not None:
            paired = ", ".join(f"{theirs} for {ours}" for theirs, ours in self._renamed.items())
            return (
                f"{self._options.against} in unoptimized ONNX Runtime{paired and ', taking its '}{paired}"
                + ", in the place of the stored outputs" * self._replaces_outputs
            )
        if not self._has_reference:
            return "nothing: that takes --against ORIGINAL, or --data with expected outputs"
        if is_fused(self._model):
            return (
                "its own function bodies in unoptimized ONNX Runtime, as there is no golden data; "
                "this checks the kernels only, and --against ORIGINAL checks the whole optimization"
            )
        return "the same file in unoptimized ONNX Runtime, as there is no golden data"


def _output_names(path: Path) -> list[str]:
    try:
        return [x.name for x in read_file(path)[0].graph.output]
    except InputError:
        return []
