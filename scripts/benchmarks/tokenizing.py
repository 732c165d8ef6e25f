"""`megasamplers tokenize` beside `tokenizers` alone and datatrove, on the source and docs of the installed packages."""

import argparse
import contextlib
import filecmp
import json
import os
import random
import resource
import string
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

import psutil
from huggingface_hub import hf_hub_download

DATATROVE = Path(__file__).resolve().parents[2] / ".venv/peers/datatrove"
SUFFIXES = (".py", ".pyi", ".h", ".c", ".cc", ".md", ".rst", ".txt")
READ = """
import itertools, json, sys
path, tokenizer, output = sys.argv[1:]
texts = (json.loads(line)["text"] for line in open(path, "rb"))
"""
ALONE = """
from tokenizers import Tokenizer
tokenizer = Tokenizer.from_file(tokenizer)
while batch := list(itertools.islice(texts, 256)):
    tokenizer.encode_batch_fast(batch)
"""
# Its default of 10,000 documents at a time would hold all of this text at once.
WITH_DATATROVE = f"""
sys.path.insert(0, {str(DATATROVE)!r})
from datatrove.data import Document
from datatrove.pipeline.tokens.megatron_tokenizer import MegatronDocumentTokenizer
step = MegatronDocumentTokenizer(output, tokenizer_name_or_path=tokenizer, batch_size=256)
step.run(Document(text, str(number)) for number, text in enumerate(texts))
"""


def write_text(path, size):
    """No file comes twice. When they run out, they come again with their letters swapped, so that the words are new."""
    walk = os.walk(sysconfig.get_path("purelib"))
    files = sorted(Path(folder, name) for folder, _, names in walk for name in names if name.endswith(SUFFIXES))
    choose, seen, letters = random.Random(0), set(), list(string.ascii_lowercase)
    choose.shuffle(files)
    with open(path, "w") as lines:
        while True:
            swap = bytes.maketrans(string.ascii_lowercase.encode(), "".join(letters).encode())
            for file in files:
                data = file.read_bytes().translate(swap)
                if data and hash(data) not in seen:
                    seen.add(hash(data))
                    lines.write(json.dumps({"text": data.decode(errors="replace")}) + "\n")
                    if (size := size - len(data)) <= 0:
                        return
            choose.shuffle(letters)


def cpu_seconds():
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def measure(*arguments):
    """CPU seconds and peak megabytes of a process and its workers. A page that they share counts once."""
    before, peak = cpu_seconds(), 0
    process = psutil.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            peak = max(peak, sum(each.memory_full_info().pss for each in (process, *process.children())))
        time.sleep(0.1)
    if process.returncode:
        sys.exit(process.stderr.read().decode())
    return cpu_seconds() - before, peak / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, default=100, help="of text for the comparison")
    parser.add_argument("--also", type=float, nargs="*", default=[300, 1000], help="other sizes, for us alone")
    options = parser.parse_args()
    tokenizer = hf_hub_download("openai-community/gpt2", "tokenizer.json")
    print("| text | tokenised by | CPU | peak memory |\n|---|---|---|---|")
    for size in sorted({options.megabytes, *options.also}):
        with tempfile.TemporaryDirectory() as folder:
            text, ours, theirs = (f"{folder}/{name}" for name in ("text.jsonl", "ours", "theirs"))
            write_text(text, size * 1e6)
            flags = ["--tokenizer", tokenizer, "--eod-token", "<|endoftext|>", "--output", ours]
            rows = {"`megasamplers tokenize`": measure("-m", "megasamplers", "tokenize", text, *flags)}
            if size == options.megabytes:
                rows["`tokenizers` alone, writing nothing"] = measure("-c", READ + ALONE, text, tokenizer, theirs)
                rows["datatrove"] = measure("-c", READ + WITH_DATATROVE, text, tokenizer, theirs)
                for suffix in (".bin", ".idx"):
                    if not filecmp.cmp(f"{ours}/text{suffix}", f"{theirs}/00000_tokens{suffix}", shallow=False):
                        sys.exit(f"Our {suffix} file differs from datatrove's.")
            for name, (seconds, megabytes) in rows.items():
                print(f"| {size:,g} MB | {name} | {seconds:.1f} s | {megabytes:,.0f} MB |", flush=True)


if __name__ == "__main__":
    main()
