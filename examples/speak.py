"""Speak a sentence into a WAV file, with a Piper voice.

    python examples/speak.py "Hello there." -o hello.wav           # needs espeak-ng
    python examples/speak.py --phonemes "həlˈəʊ ðˈeə." -o hello.wav

The voice is fetched with huggingface_hub, unless --voice names an .onnx file that has its .onnx.json beside it.
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
import unicodedata
import wave
from pathlib import Path

import numpy as np

import pumice as pm

VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


def fetch_voice():
    from huggingface_hub import hf_hub_download

    hf_hub_download("rhasspy/piper-voices", f"{VOICE}.json")
    return hf_hub_download("rhasspy/piper-voices", VOICE)


def phonemes_of(text, language):
    if not shutil.which("espeak-ng"):
        sys.exit("Turning text into phonemes needs espeak-ng. Install it, or give IPA phonemes with --phonemes.")
    spoken = []
    # espeak-ng drops punctuation, which the voice needs for its pauses.
    for clause, mark in re.findall(r"(.+?)(?:([.,;:!?])+(?:\s+|$)|$)", " ".join(text.split())):
        command = ["espeak-ng", "-q", "--ipa", "-v", language, "--stdin"]
        result = subprocess.run(command, input=clause, capture_output=True, encoding="utf-8", check=True)
        spoken.append(" ".join(result.stdout.split()) + mark)
    return " ".join(spoken)


def ids_of(phonemes, table):
    """Between a start and an end mark, with a blank after each."""
    known = [symbol for symbol in unicodedata.normalize("NFD", phonemes) if symbol in table]
    if not known:
        sys.exit(f"There is nothing in {phonemes!r} that this voice can say.")
    return [number for symbol in ("^", *known) for number in table[symbol] + table["_"]] + table["$"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text")
    parser.add_argument("--phonemes", action="store_true", help="the text is IPA phonemes")
    parser.add_argument("--voice", help="a Piper voice's .onnx file")
    parser.add_argument("-o", "--output", default="speech.wav")
    options = parser.parse_args()

    voice = options.voice or fetch_voice()
    config = json.loads(Path(f"{voice}.json").read_text(encoding="utf-8"))
    phonemes = options.text if options.phonemes else phonemes_of(options.text, config["espeak"]["voice"])
    ids = ids_of(phonemes, config["phoneme_id_map"])
    scales = [config["inference"][name] for name in ("noise_scale", "length_scale", "noise_w")]
    feed = {"input": [ids], "input_lengths": [len(ids)], "scales": scales}
    if config.get("num_speakers", 1) > 1:
        feed["sid"] = [0]
    audio = pm.load_onnx(voice).run(None, feed)[0].reshape(-1)

    rate = config["audio"]["sample_rate"]
    with wave.open(options.output, "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        file.writeframes((audio * (32767 / max(np.abs(audio).max(), 0.01))).astype(np.int16).tobytes())
    print(f"Wrote {len(audio) / rate:.2f} seconds of speech to {options.output}")


if __name__ == "__main__":
    main()
