"""Add real inputs to models of the zoo, for calibration.

    python -m scripts.zoo_samples ZOO --speech FOLDER [NAME...]

Writes ZOO/<name>/samples/*.npz for `--precision auto`, and ZOO/<name>/unseen/*.npz to judge its result by.
The two share no paragraph, photograph or recording. The text is Python's language reference, the photographs
are those that come with scikit-image, and the speech is the .wav files below FOLDER, such as Debian's
asterisk-core-sounds-en-wav.

Needs what scripts.zoo needs.
"""

import argparse
import functools
import itertools
import pydoc_data.topics
import re
from pathlib import Path

import numpy as np
import onnxruntime as ort
import scipy.io.wavfile
import scipy.signal
import skimage.data
import skimage.transform
import transformers
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from scripts.zoo import IMAGENET

COUNTS = {"samples": 32, "unseen": 16}
PHOTOGRAPHS = {
    "samples": ("astronaut", "coffee", "rocket", "immunohistochemistry", "camera", "grass", "coins", "clock"),
    "unseen": ("chelsea", "hubble_deep_field", "brick", "retina"),
}
TOKENS, CACHED_TOKENS, SAMPLE_RATE = 128, 63, 16000


def own_share(items, part):
    """Every third item is kept from calibration."""
    return [x for number, x in enumerate(items) if (number % 3 == 2) == (part == "unseen")]


def paragraphs(part, random):
    found = (" ".join(x.split()) for text in pydoc_data.topics.topics.values() for x in text.split("\n\n"))
    prose = own_share(sorted({x for x in found if len(x) > 400 and not re.search(r"::=|>>>|--|\|", x)}), part)
    return itertools.cycle(random.permutation(prose).tolist())


def tokenizer_of(repo):
    return Tokenizer.from_file(hf_hub_download(repo, "tokenizer.json"))


def texts(model, part, random, repo, batch):
    tokenizer, source = tokenizer_of(repo), paragraphs(part, random)
    tokenizer.enable_truncation(TOKENS)
    tokenizer.enable_padding(length=TOKENS)
    while True:
        rows = tokenizer.encode_batch(list(itertools.islice(source, batch)))
        yield {
            "input_ids": np.array([x.ids for x in rows], np.int64),
            "attention_mask": np.array([x.attention_mask for x in rows], np.int64),
            "token_type_ids": np.array([x.type_ids for x in rows], np.int64),
        }


def decode_steps(model, part, random):
    """One token each, after a prefill of real text."""
    tokenizer, session = tokenizer_of("HuggingFaceTB/SmolLM2-135M-Instruct"), ort.InferenceSession(model)
    pasts = [x for x in session.get_inputs() if x.name.startswith("past")]

    def feeds(ids, start, cache):
        return {
            "input_ids": np.array([ids[start:]], np.int64),
            "attention_mask": np.ones((1, len(ids)), np.int64),
            "position_ids": np.arange(start, len(ids))[None],
            **{x.name: y for x, y in zip(pasts, cache, strict=True)},
        }

    empty = [np.zeros((1, x.shape[1], 0, x.shape[3]), np.float32) for x in pasts]
    for text in paragraphs(part, random):
        if len(ids := tokenizer.encode(text).ids[: CACHED_TOKENS + 1]) > CACHED_TOKENS:
            yield feeds(ids, CACHED_TOKENS, session.run(None, feeds(ids[:-1], 0, empty))[1:])


def crops(model, part, random, norm=IMAGENET):
    for name in itertools.chain.from_iterable(
        [x] * (COUNTS[part] // len(PHOTOGRAPHS[part])) for x in PHOTOGRAPHS[part]
    ):
        image = np.atleast_3d(getattr(skimage.data, name)())
        side = int(min(image.shape[:2]) * random.uniform(0.5, 1))
        top, left = (random.integers(x - side + 1) for x in image.shape[:2])
        crop = skimage.transform.resize(image[top : top + side, left : left + side], (224, 224))
        pixels = (np.broadcast_to(crop, (224, 224, 3)) - norm[0]) / norm[1]
        yield {"pixel_values": np.ascontiguousarray(pixels.transpose(2, 0, 1)[None], np.float32)}


def utterances(model, part, random, folder):
    """Recordings joined to between 5 and 25 seconds."""
    files, extract = own_share(sorted(folder.rglob("*.wav")), part), transformers.WhisperFeatureExtractor()
    if not files:
        raise SystemExit(f"{folder} holds too few .wav files")
    source = itertools.cycle(random.permutation(files))
    while True:
        audio, wanted = np.zeros(0), random.uniform(5, 25) * SAMPLE_RATE
        while len(audio) < wanted:
            rate, clip = scipy.io.wavfile.read(next(source))
            audio = np.append(audio, scipy.signal.resample_poly(clip / 2**15, SAMPLE_RATE, rate))
        yield {
            "input_features": extract(audio, sampling_rate=SAMPLE_RATE, return_tensors="np").input_features
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("zoo", type=Path)
    parser.add_argument("--speech", type=Path, required=True, help="a folder of 16-bit mono .wav files")
    parser.add_argument("names", nargs="*", metavar="name")
    args = parser.parse_intermixed_args()
    sources = {
        "minilm": functools.partial(texts, repo="Xenova/all-MiniLM-L6-v2", batch=2),
        "bert": functools.partial(texts, repo="google-bert/bert-base-uncased", batch=1),
        "resnet50": crops,
        "whisper-encoder": functools.partial(utterances, folder=args.speech),
        "smollm2": decode_steps,
    }
    if unknown := [name for name in args.names if name not in sources]:
        parser.error("unknown model: " + ", ".join(unknown))
    for name, (part, count) in itertools.product(args.names or sources, COUNTS.items()):
        (folder := args.zoo / name / part).mkdir(exist_ok=True)
        found = sources[name](args.zoo / name / "model.onnx", part, np.random.default_rng(0))
        for number, feeds in enumerate(itertools.islice(found, count)):
            np.savez(folder / f"{number:02}.npz", **feeds)
        print(f"{name}: {count} data sets in {folder}", flush=True)


if __name__ == "__main__":
    main()
