"""Every example in the docs and docstrings runs. tests/support/examples.py says how."""

import ast
import doctest
import importlib
import importlib.metadata
import os
import re
import runpy
import subprocess
import sys
import types
from pathlib import Path

import pytest
import tomllib
import torch

import megasamplers as ms
from tests.support.corpora import write_pair
from tests.support.examples import PAGES, SOURCES, blocks, commands, example, named_examples, run_example
from tests.support.peers import ROOT
from tests.support.processes import run_ranks

WITH_DOCTESTS = [file for file in SOURCES if re.search(r"^ *>>> ", file.read_text(), re.MULTILINE)]


def in_fork(folder, function):
    """Examples change their process. A fork saves importing the frameworks again."""

    def main(_):
        os.chdir(folder)
        return function()

    return run_ranks(1, main, process_group=False, timeout=500)[0]


def run_console(text):
    environment = {**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    assert text.startswith("$ ")
    for entry in re.split(r"^\$ ", text.replace("\\\n", ""), flags=re.MULTILINE)[1:]:
        command, _, expected = entry.partition("\n")
        result = subprocess.run(command, shell=True, env=environment, capture_output=True, text=True)
        output = result.stdout + result.stderr
        assert output.strip() == expected.strip(), f"$ {command}\n{output}"
        assert result.returncode == (1 if re.search("^Unsafe: |killed by SIGKILL", expected) else 0), command


def check_excerpt(text, file):
    def lines(source):
        return (line.partition("  #")[0].strip() for line in source.splitlines())

    rest = lines((ROOT / file).read_text())
    assert [line for line in lines(text) if line != "..." and line not in rest] == [], f"not in this order in {file}"


def run_page(page):
    module = sys.modules["page"] = types.ModuleType("page")  # Checkpoints pickle classes by their module's name.
    module.__file__ = str(page)
    for block in blocks(page):
        match block:
            case _, "test", _, _:
                pass
            case _, "title", name, text:
                Path(name).write_text(text)
            case "python", "from", file, text:
                assert f"$ python {file}" in page.read_text()
                check_excerpt(text, file)
            case "python", "ranks", size, text:
                run_ranks(int(size), lambda _, text=text: exec(text, vars(module)))
            case "python", "", _, text:
                exec(compile(text, page, "exec"), vars(module))
            case "console", "", _, text:
                run_console(text)
            case _:
                pytest.fail(f"Nothing runs this block:\n{block.text}")


@pytest.mark.parametrize(
    "page",
    [pytest.param(page, marks=[pytest.mark.long] * (page.stem == "tutorial")) for page in PAGES if blocks(page)],
    ids=lambda page: page.name,
)
def test_a_page_runs(page, tmp_path):
    (tmp_path / "scripts").symlink_to(ROOT / "scripts")  # As in a checkout.
    for block in (block for block in blocks(page) if block[:2] == ("python", "")):
        imports = [line for line in ast.parse(block.text).body if isinstance(line, ast.Import | ast.ImportFrom)]
        exec(ast.unparse(imports), {})  # Here, so that later pages and tests needn't pay for them.
    in_fork(tmp_path, lambda: run_page(page))


@pytest.mark.parametrize("file", WITH_DOCTESTS, ids=lambda file: file.stem)
def test_the_docstrings_examples_are_true(file):
    module = importlib.import_module(".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"))
    failed, attempted = doctest.testmod(module, extraglobs={name: getattr(ms, name) for name in ms.__all__})
    assert (failed, attempted > 0) == (0, True)


@pytest.mark.long
def test_the_readmes_three_commands_take_text_to_a_model(tmp_path):
    for name in ("scripts", "docs"):
        (tmp_path / name).symlink_to(ROOT / name)
    ran = [
        subprocess.run([Path(sys.executable).with_name(program), *words], cwd=tmp_path, capture_output=True, text=True)
        for program, *words in commands("three-commands")
    ]
    assert [one.returncode for one in ran] == [0, 1, 0], [one.stderr for one in ran]
    assert "killed by SIGKILL" in ran[1].stderr
    assert re.fullmatch(r"Training from step 11 with --ranks 1\nFinished step 30.* from 11 to \d\n", ran[2].stdout)


def test_the_readmes_model_is_part_of_the_one_that_is_killed_and_resumed():
    check_excerpt(example("readme-config") + example("readme-model"), "docs/nemo.md")


def test_each_named_example_has_a_test():
    tests = "".join(file.read_text() for file in (ROOT / "tests").rglob("*.py"))
    assert {*named_examples()} == {*re.findall(r'(?:example|commands)\(\s*"([\w-]+)"', tests)}


def test_every_extra_that_the_docs_install_exists_and_is_installed_by_setup():
    def extras(text):
        return {name for listed in re.findall(r"""["']\.\[([^\]]*)\]["']""", text) for name in listed.split(",")}

    named = extras("".join(file.read_text() for file in PAGES + SOURCES))
    offered = {*importlib.metadata.metadata("megasamplers").get_all("Provides-Extra")}
    assert {"megatron", "docs"} < named <= offered & extras((ROOT / "scripts/setup").read_text())


def test_the_diagram_of_folders_has_the_layers_that_are_enforced():
    drawn = [{*re.findall(r"(\w+)/(?: |$)", line)} for line in example("folders").splitlines()]
    (contract,) = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"]
    folders = {path.parent.name for path in (ROOT / "megasamplers").glob("*/__init__.py")}
    assert drawn == [names for layer in contract["layers"] if (names := {*layer.split(" | ")} & folders)]
    assert set().union(*drawn) == folders


def test_the_diagram_shows_a_real_run():
    rows = {line.split()[0]: [*map(int, line.split()[1:])] for line in example("positions").splitlines()[1:]}
    config, state, found = {"name": "shuffled", "micro_batch_size": 2, "global_batch_size": 8}, None, []
    for size in (2, 4):
        loaders = [
            ms.build_dataloader(range(100), config, data_parallel_rank=n, data_parallel_size=size) for n in range(size)
        ]
        for rank, loader in enumerate(loaders):
            if state:
                loader.load_state_dict(state)
            found += [(sample, rank) for batch in next(loader.global_batches()) for sample in batch.tolist()]
        state = loader.state_dict()
    assert sorted(found) == sorted(zip(rows["sample"], rows["rank"], strict=True))
    assert loader.batch_sampler.order.take(rows["position"]).tolist() == rows["sample"]


def test_the_benchmarks_run_on_tiny_data(tmp_path):
    def main():
        with open("tables", "w") as sys.stdout:
            for python, script, *arguments in commands("benchmarks"):
                assert python == ".venv/bin/python"
                sys.argv = [script, *arguments, "--quick"]
                runpy.run_path(str(ROOT / script), run_name="__main__")

    for name in ("megatron.core.datasets.helpers", "trl.data_utils"):
        importlib.import_module(name)
    (tmp_path / "docs").mkdir()
    in_fork(tmp_path, main)
    tables = (tmp_path / "tables").read_text()
    rows = ("a whole epoch", "torchdata", "5,054", "a plain DataLoader", "1,000 changes", "TRL", "packed", "Accelerate")
    assert [
        row for row in (*rows, "num_tokens_fn", "log-normal", "cold disk", "1 GB", "| datatrove") if row not in tables
    ] == []
    assert (tmp_path / "docs/scaling.png").stat().st_size > 10_000


def test_indexed_documents(tmp_path, monkeypatch):
    from tokenizers import Tokenizer

    monkeypatch.chdir(tmp_path)
    os.mkdir("data")
    tokenizer = Tokenizer.from_pretrained("openai-community/gpt2")
    write_pair("data/web_text_document", [tokenizer.encode(text).ids for text in ("One page.", "Another.")])
    assert (
        run_example("IndexedDocuments", IndexedDocuments=ms.IndexedDocuments, tokenizer=tokenizer)["text"]
        == "One page."
    )


def test_prepare(tmp_path):
    from accelerate import Accelerator

    from megasamplers.integrations.accelerate import prepare

    def main():
        given = {"accelerator": Accelerator(cpu=True), "dataset": range(6), "build_dataloader": ms.build_dataloader}
        return torch.cat(list(run_example("prepare", prepare=prepare, **given)["loader"])).tolist()

    assert in_fork(tmp_path, main) == ms.ShuffledOrder(6).take(range(6)).tolist()


def test_sampler_checkpoint(tmp_path):
    from lightning.pytorch import Trainer
    from lightning.pytorch.demos.boring_classes import BoringModel

    from megasamplers.integrations.lightning import SamplerCheckpoint

    class Model(BoringModel):
        def train_dataloader(self):
            return ms.build_dataloader(torch.ones(8, 32), {"name": "shuffled", "micro_batch_size": 2})

        def on_train_batch_end(self, *_):
            self.trainer.should_stop = True

    def main():
        run_example("SamplerCheckpoint", Trainer=Trainer, SamplerCheckpoint=SamplerCheckpoint, model=Model())

    in_fork(tmp_path, main)
    assert [torch.load(file)["consumed_samples"] for file in tmp_path.rglob("*.ckpt")] == [2]


def test_sampler_data_mixin(tmp_path):
    from nemo.core import ModelPT
    from omegaconf import OmegaConf

    from megasamplers.integrations.nemo import SamplerDataMixin

    def main():
        cls = run_example("SamplerDataMixin", SamplerDataMixin=SamplerDataMixin, ModelPT=ModelPT, TextDataset=list)[
            "Model"
        ]
        config = OmegaConf.create({"train_ds": {"path": "abcd", "micro_batch_size": 2}})
        return list(type("Concrete", (cls,), {"list_available_models": None})(config).train_dataloader())

    assert in_fork(tmp_path, main) == [["a", "b"], ["c", "d"]]


def test_sampler_trainer_mixin(tmp_path):
    from tests.support import fine_tuning as f

    def main():
        rows, args = [{"input_ids": [1, 2], "labels": [1, 2]}] * 22, f.arguments(tmp_path, max_steps=2)
        classes = {"SamplerTrainerMixin": f.SamplerTrainerMixin, "Trainer": f.Trainer}
        run_example("SamplerTrainerMixin", model=f.model(), args=args, dataset=rows, **classes)

    in_fork(tmp_path, main)
    assert (tmp_path / "checkpoint-2/sampler_state.json").exists()


def test_the_tests_that_check_install_names_exist():  # That script is too slow for CI.
    paths = re.findall(r"(?<=\s)tests/[\w{},/*.]+", (ROOT / "scripts/check-install").read_text())
    assert paths
    subprocess.run(["bash", "-c", f"ls -d {' '.join(paths)}"], cwd=ROOT, check=True)
