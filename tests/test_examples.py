"""The examples, and every Python block of the manual, run as they stand."""

import ast
import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import runnext
from runnext.core.lowlevel import IS_COMPILED
from support import PATIENCE, run_script

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *ROOT.glob("CONTRIBUTING.md"), *sorted(ROOT.glob("docs/*.md"))]
FILE_NAME = re.compile(r"# (\w+\.py)\n")
PROGRAMS = {"python": [sys.executable], "runnext": [sys.executable, "-m", "runnext_stress"]}
TOKEN = re.compile(r"rn2-\w+")


def blocks_of(page):
    """The language and the text of each fenced block."""
    return re.findall(r"```(\w+)\n(.*?)```", page.read_text("utf-8"), re.S)


def files_of(page):
    return [text for _, text in blocks_of(page) if FILE_NAME.match(text)]


def scripts_of(page):
    return [
        text for kind, text in blocks_of(page) if kind == "python" and not FILE_NAME.match(text)
    ]


@pytest.mark.parametrize(
    "block",
    [
        pytest.param(block, id=f"{page.name}-{number}")
        for page in PAGES
        for number, block in enumerate(scripts_of(page))
    ],
)
def test_doc_block(tmp_path, block):
    """A comment after a `print` is what it prints."""
    child = run_script(tmp_path, block)
    assert (child.returncode, child.stderr) == (0, "")
    assert child.stdout.splitlines() == re.findall(r"print\(.*\)  # (.*)", block)


def assert_shows(output, shown):
    """`...` stands for any text. A line of only that marks an excerpt.

    An excerpt's lines may come in any order, since a profile sorts its rows by their times.
    """
    printed, expected = ([" ".join(x.split()) for x in y.splitlines()] for y in (output, shown))
    patterns = [".*".join(map(re.escape, line.split("..."))) for line in expected]
    if "..." in expected:
        for pattern in patterns:
            assert any(re.fullmatch(pattern, line) for line in printed), (pattern, output)
    else:
        assert re.fullmatch("\n".join(patterns), "\n".join(printed)), (shown, output)


@pytest.mark.timeout(0)  # each command has a limit of its own
@pytest.mark.parametrize("page", [*filter(files_of, PAGES)], ids=lambda page: page.name)
def test_page_that_builds_up_files(tmp_path, page):
    """Follow a page as its reader would, in one folder.

    A block whose first line is `# name.py` is saved under that name. In a `console` block, each
    `$` line is run, and prints what follows it. `rn2-...` stands for the last token printed.
    """
    token = ""
    for kind, text in blocks_of(page):
        if name := FILE_NAME.match(text):
            (tmp_path / name[1]).write_text(text, "utf-8")
        elif kind == "console":
            for session in re.split(r"^\$ ", text, flags=re.M)[1:]:
                line, _, shown = session.partition("\n")
                program, *arguments = shlex.split(line.replace("rn2-...", token))
                child = subprocess.run(
                    [*PROGRAMS[program], *arguments],
                    cwd=tmp_path,
                    # A file that is replaced within a second could be run from its old bytecode.
                    env={**os.environ, "PYTHONDONTWRITEBYTECODE": "1"},
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    text=True,
                    timeout=PATIENCE,
                )
                assert child.returncode == (1 if shown.startswith("FAILED") else 0), child.stdout
                assert_shows(child.stdout, shown)
                token = [token, *TOKEN.findall(child.stdout)][-1]


def names_from_runnext(source):
    """The dotted names that it imports from our packages, or takes from `runnext` or `nn`."""
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import(names):
                yield from (x.name for x in names if x.name.startswith("runnext"))
            case ast.ImportFrom(module, names) if module.startswith("runnext"):
                yield from (f"{module}.{x.name}" for x in names)
            case ast.Attribute(ast.Name("runnext"), name):
                yield f"runnext.{name}"
            case ast.Attribute(ast.Name("nn"), name):
                yield f"runnext.nn.{name}"


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_an_example_uses_only_public_names(path):
    public = {f"{x.__name__}.{name}" for x in (runnext, runnext.nn) for name in x.__all__}
    assert {*names_from_runnext(path.read_bytes())} - public == {"runnext"}
    assert not re.findall(r"\._[a-z]\w*", path.read_text("utf-8"))


def example(name, *arguments):
    command = [sys.executable, ROOT / f"examples/{name}.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)


def kmeans(*arguments):
    return example("kmeans", "--iterations", "2", *arguments)


@pytest.mark.slow
def test_kmeans_on_the_photograph():
    child = kmeans()
    assert child.returncode == 0, child.stderr
    assert "the centres match NumPy's" in child.stdout
    assert "slot_hits" in child.stdout
    assert ("engine was used" if IS_COMPILED else "engine was not used") in child.stdout


@pytest.mark.parametrize(("array", "code"), [(np.arange(300, dtype=">i2"), 0), (["text"], 2)])
def test_kmeans_on_a_file(tmp_path, array, code):
    np.save(tmp_path / "my points.npy", array)
    assert kmeans(tmp_path / "my points.npy").returncode == code


@pytest.mark.parametrize(("size", "tile"), [("300", "64"), ("1", "512")])
def test_cholesky(size, tile):
    child = example("cholesky", "--size", size, "--tile", tile, "--workers", "3")
    assert (child.returncode, child.stderr) == (0, "")
    assert child.stdout.count("the factor matches NumPy's") == 2


def test_the_pipeline_converts_every_file_and_stops_at_a_bad_one(tmp_path):
    source, target = tmp_path / "raw files", tmp_path / "out"
    source.mkdir()
    for number in range(12):
        np.save(source / f"{number}.npy", np.array([[0, 7], [number + 1, 7]], ">i2"))
    child = example("pipeline", source, target, "--workers", "1", "--depth", "0")
    assert (child.returncode, child.stdout, child.stderr) == (0, "wrote 12 files\n", "")
    assert [np.load(path).tolist() for path in target.iterdir()] == [[[-1, 0], [1, 0]]] * 12

    np.save(source / "1.npy", ["text"])
    child = example("pipeline", source, target)
    assert (child.returncode, child.stderr.count("\n")) == (1, 1)
    assert child.stderr.startswith("error: 1.npy: expected rows of real numbers")


@pytest.mark.slow
def test_the_service_answers_others_while_one_request_runs_out_of_time():
    child = example("service", "--deadline", "3")
    assert (child.returncode, child.stderr) == (0, "")
    noise = np.random.default_rng(0).random((1000, 1000))
    _, *quick, slow = child.stdout.splitlines()
    assert sorted(quick) == [
        f"20 -> {np.linalg.eigvalsh(noise + noise.T)[-1]:.3f}",
        "many -> error: send a number of steps, from 1 to 999999999",
    ]
    assert slow == "100000000 -> error: the deadline passed"


@pytest.fixture(scope="module")
def encoder():
    """The example, its weights, and the path of the same model in ONNX."""
    hub = pytest.importorskip("huggingface_hub", reason="needs the extra 'encoder'")
    pytest.importorskip("tokenizers", "1", reason="needs the extra 'encoder'")
    names = runpy.run_path(ROOT / "examples/encoder.py")
    try:
        exported = hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
        return names, names["load_weights"](), exported
    except hub.errors.LocalEntryNotFoundError:
        pytest.skip("the weights cannot be downloaded")


@pytest.mark.slow
def test_the_encoder_gives_the_references_vectors(encoder):
    names, weights, exported = encoder
    tokens, mask = names["tokenize"](names["SENTENCES"])
    assert not mask.all()
    feeds = {"input_ids": tokens, "attention_mask": mask.astype("i8"), "token_type_ids": 0 * tokens}
    (states,) = pytest.importorskip("onnx.reference").ReferenceEvaluator(exported).run(None, feeds)
    means = np.array([row[kept == 1].mean(axis=0) for row, kept in zip(states, mask, strict=True)])
    expected = means / np.linalg.norm(means, axis=1, keepdims=True)

    with runnext.Executor(2) as ex:
        graph = names["captured"](ex, weights, 0 * tokens, np.ones_like(mask))
        replayed = graph(tokens, mask).numpy()
    for vectors in (replayed, names["encode"](weights, tokens, mask)):
        np.testing.assert_allclose(vectors, expected, rtol=0, atol=2e-6, strict=True)
    with runnext.Executor(1) as ex:
        tensors = {name: ex.tensor(array, copy=False) for name, array in weights.items()}
        eager = names["encode"](tensors, ex.tensor(tokens), ex.tensor(mask))
        assert eager.tobytes() == replayed.tobytes()


@pytest.mark.slow
def test_the_encoder_ranks_by_meaning(encoder):
    child = example("encoder", "A puppy runs.", "Shares fell sharply.", "The young dog sprints.")
    assert child.returncode == 0, child.stderr
    assert re.findall("puppy|Shares|dog", child.stdout) == ["puppy", "dog", "Shares"]


def test_the_benchmark_times_the_examples_encoder():
    def source_in(path):
        """That of `encode`, without its annotations."""
        tree = ast.parse((ROOT / path).read_bytes())
        (encode,) = [x for x in tree.body if getattr(x, "name", "") == "encode"]
        for node in ast.walk(encode):
            if isinstance(node, ast.arg):
                node.annotation = None
            elif isinstance(node, ast.FunctionDef):
                node.returns = None
        return ast.unparse(encode)

    assert source_in("stress/runnext_stress/bench/networks/encoder.py") == source_in(
        "examples/encoder.py"
    )
