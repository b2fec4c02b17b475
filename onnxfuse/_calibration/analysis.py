"""What each format would save and cost in each region, before any choice is run."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping

import onnx_ir as ir

from onnxfuse._calibration.formats import SIGNIFICAND_BITS, Format, savings
from onnxfuse._calibration.frontier import Choice, Option
from onnxfuse._calibration.goal import Goal
from onnxfuse._calibration.narrowing import Narrower
from onnxfuse._calibration.quantizers import Quantizer, Quantizers
from onnxfuse._calibration.regions import Region, find_regions
from onnxfuse._calibration.samples import Samples
from onnxfuse._calibration.sensitivity import PROBE_BITS, squared_errors
from onnxfuse._calibration.statistics import gather_statistics
from onnxfuse._graph.copying import copy_model
from onnxfuse._graph.opsets import with_opset
from onnxfuse._graph.tracing.example_shapes import Shapes
from onnxfuse._optimize.describe import describe_fused
from onnxfuse._optimize.pipeline import Options, plan_fusion
from onnxfuse._optimize.platform import Platform
from onnxfuse._report import schema
from onnxfuse._target_api.target import precision_on
from onnxfuse._targets.registry import multiplies_fp8, prefers_small_pairs, target_roofline

OnStep = Callable[[str], None]

_LEAST_SAVING = 0.001  # of the model's time
_MOST_PROBED_SETS, _MOST_PROBING_FLOPS = 4, 2e12
_SPENT_ON_ROOM = 0.2  # of the tolerance's square, at most
_HOPELESS = 1e6  # a squared error


class Analysis:
    """`model` is simplified, and is not changed."""

    def __init__(self, model: ir.Model, platform: Platform, shapes: Shapes, options: Options) -> None:
        self.model, self._platform = model, platform
        self._with_opset = functools.cache(functools.partial(with_opset, model))
        fusion = plan_fusion(copy_model(model), "fp32", shapes, options)

        def report_at(precision: str) -> schema.Report:
            return describe_fused(fusion.model, "", platform, precision, fusion=fusion).report

        report, target = report_at("fp32"), platform.target
        self.regions = list(find_regions(fusion, report["fused_ops"]))
        self.nanoseconds = sum(x["nanoseconds"] for x in report["fused_ops"])
        self._flops = report["summary"]["flops"]
        # Where both exist they are equally fast, and float16 keeps more digits. A CPU's tf32 is Winograd.
        spare = Format.BF16 if Format.FP16 in target.precisions else None
        spare = Format.TF32 if Format.WINOGRAD in target.precisions else spare
        rounded = {
            form: {x["id"]: x for x in report_at(precision_on(target, form))["fused_ops"]}
            for form in SIGNIFICAND_BITS
            if form in target.precisions and form != spare
        }
        self._savings: dict[Region, dict[Format, float]] = {}
        for region in (x for x in self.regions if not x.reason):
            rows = {form: by_id[region.row["id"]] for form, by_id in rounded.items()}
            found = savings(region, rows, target_roofline(target), multiplies_fp8(target))
            least = _LEAST_SAVING * self.nanoseconds
            if found := {form: x for form, x in found.items() if x > least and self._with_opset(form.opset)}:
                self._savings[region] = found
            elif not region.products and region.row["kind"] != "attention":
                region.reason = (
                    "only a MatMul, a Gemm or an ungrouped Conv is quantized, and only if its weight is an "
                    "initializer that is no input"
                )
            else:
                region.reason = f"no narrow format would make the model faster on {platform.device}"

    def speed_up(self, choice: Choice) -> float:
        return self.nanoseconds / (self.nanoseconds - choice.saving) if choice.options else 1

    def options(self, samples: Samples, goal: Goal, on_step: OnStep) -> dict[Region, list[Option]]:
        """Runs the model on the calibration sets. `narrowed` then knows the ranges."""
        data_sets, weighted = samples.calibration, [x for x in self._savings if x.products]
        seen = gather_statistics(
            self.model,
            weighted,
            data_sets,
            lambda x: on_step(f"ranges, data set {x + 1} of {len(data_sets)}"),
        )
        quantizers: dict[tuple[Region, Format], Quantizer] = {}
        probes: dict[Region, Quantizer | None] = {}
        roomier: dict[Region, list[Quantizer]] = {}
        for number, (region, own) in enumerate(self._savings.items(), 1):
            on_step(f"scales, region {number} of {len(self._savings)}")
            if region in seen:
                found = Quantizers(region, seen[region], prefers_small_pairs(self._platform.target))
                quantizers |= {(region, form): x for form in own if (x := found.best(form))}
                probes[region] = found.probe()
                if best := quantizers.get((region, Format.INT8)):
                    roomier[region] = list(found.roomier(best))
            elif region.products:
                region.reason = "its input is empty, NaN, infinite or huge on a calibration set"
            else:
                probes[region] = None
        if not probes:
            return {}
        count = min(max(int(_MOST_PROBING_FLOPS / len(probes) / max(self._flops, 1)), 1), _MOST_PROBED_SETS)
        probed = data_sets[len(data_sets) // count // 2 :: len(data_sets) // count][:count]
        errors = squared_errors(
            self.model,
            probes,
            probed,
            goal,
            lambda x: on_step(f"sensitivity, region {x + 1} of {len(probes)}"),
        )
        # Where rounding hardly shows in the outputs, room for new inputs is nearly free.
        for region, wide in roomier.items():
            best, probe = quantizers[region, Format.INT8], probes[region]
            spare = _SPENT_ON_ROOM / len(probes) * (probe.error if probe else 0)
            affordable = (x for x in wide if errors[region] * (x.error - best.error) <= spare)
            quantizers[region, Format.INT8] = next(affordable, best)
        self._narrower = Narrower(seen, quantizers)
        options = {x: list(self._options_of(x, probes[x], errors[x], quantizers)) for x in probes}
        for region in (x for x, own in options.items() if not own):
            region.reason = "the calibration sets give it too few rows, or only zeros"
        return options

    def _options_of(
        self,
        region: Region,
        probe: Quantizer | None,
        probed_error: float,
        quantizers: Mapping[tuple[Region, Format], Quantizer],
    ) -> Iterator[Option]:
        """The outputs' squared error is taken to grow in proportion to the region's own."""
        for form, saving in self._savings[region].items():
            if probe is None:
                error = probed_error * 4.0 ** (PROBE_BITS - SIGNIFICAND_BITS[form])
            elif (quantizer := quantizers.get((region, form))) and probe.error:
                error = probed_error * quantizer.error / probe.error
            else:
                continue
            if not math.isnan(error):
                yield Option(form, saving, min(error, _HOPELESS))

    def narrowed(self, choice: Choice) -> ir.Model:
        formats = {region: x.format for region, x in choice.options.items()}
        model = self._with_opset(max(x.opset for x in formats.values()))
        assert model
        return self._narrower.narrowed(model, formats)
