"""The names and signatures that every later release has to keep.

To record an addition, run this file as a script from the repository's root. A line may be added, or gain an optional
argument, and nothing else.
"""

import importlib
import inspect
import re
import subprocess
import sys
from pathlib import Path

LISTING = Path(__file__).parent / "fixtures/public-api.txt"
MODULES = [
    "megasamplers",
    *(f"megasamplers.compat.{name}" for name in ("bridge", "cerebras", "fairseq", "megatron_lm", "nemo2")),
    *(f"megasamplers.integrations.{name}" for name in ("accelerate", "lightning", "megatron", "nemo")),
    *(f"megasamplers.integrations.{name}" for name in ("checkpoint", "transformers")),
]
# What the package's own parts ask of one another. mkdocs.yml leaves these out of the reference.
INTERNAL = re.compile(re.search(r'filters: \["!\^_", "!(.*)"\]', (LISTING.parents[2] / "mkdocs.yml").read_text())[1])


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters if p.name != "self"]))


def members(cls, listed):
    """What this package's classes define, except for overrides of a framework's hooks."""
    foreign = [base for base in cls.__mro__ if not base.__module__.startswith("megasamplers")]
    for base in (base for base in cls.__mro__ if base not in foreign):
        for name, member in vars(base).items():
            if (
                name[0] != "_"
                and not INTERNAL.match(name)
                and (base, name) not in listed
                and not any(hasattr(other, name) for other in foreign)
            ):
                listed.add((base, name))
                is_method = inspect.isfunction(member) or isinstance(member, classmethod)
                yield name + (signature(getattr(cls, name)) if is_method else "")


def listing():
    listed = set()
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            if name == "MegatronDataSampler":  # It exists only beside NeMo 2, whose signature it inherits.
                yield f"{module.__name__}.{name}"
                continue
            thing = getattr(module, name)
            is_error = inspect.isclass(thing) and issubclass(thing, Exception)
            yield f"{module.__name__}.{name}{'' if is_error else signature(thing)}"
            for member in sorted(set(members(thing, listed))) if inspect.isclass(thing) else ():
                yield f"{module.__name__}.{name}.{member}"


def test_the_public_names_and_signatures_are_the_recorded_ones():
    assert list(listing()) == LISTING.read_text().splitlines()


def test_samplers_and_configs_need_only_numpy():
    program = (
        "import sys, megasamplers as ms\n"
        "for name in ('sequential', 'random', 'shuffled', 'evaluation'):\n"
        "    list(ms.build_sampler({'name': name, 'micro_batch_size': 2}, 10))\n"
        "print(sorted({'torch', 'hydra', 'omegaconf', 'rich', 'yaml'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[]"


if __name__ == "__main__":
    LISTING.write_text("".join(f"{line}\n" for line in listing()))
