"""Run the manual's examples that need only the sample images, and check its links."""

import re
import shlex
import subprocess
import sys
import textwrap
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise, takewhile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from ksvd_denoise.cli.commands import COMMAND_GROUP, run_command
from ksvd_denoise.dictionaries.builtin import is_builtin_name

ROOT = Path(__file__).parent.parent
# The smallest size that contains the documented `--crop 64,64,128,128`.
SAMPLE_SIZE = 192
# Python blocks and commands that must run, so that a parsing fault cannot skip them unnoticed.
MIN_EXAMPLE_COUNTS = {
    "README.md": Counter(python=1, sh=1),
    "docs/api.md": Counter(python=9),
    "docs/batches.md": Counter(sh=4),
    "docs/dictionaries.md": Counter(python=2, sh=6),
    "docs/ksvd.md": Counter(python=1, sh=5),
    "docs/usage.md": Counter(sh=9),
}
PAGES = sorted({*MIN_EXAMPLE_COUNTS, *(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))})
OUTPUT_OPTIONS = {"-o", "--output", "--comparison", "--plot", "--residual", "--save-dictionary"}
CODE_BLOCK_PATTERN = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.DOTALL | re.MULTILINE)
LINK_PATTERN = re.compile(r"\]\((?!https?:)(?P<path>[^)#]*)#?(?P<anchor>[^)]*)\)")
COMMAND_PATTERN = re.compile(
    r"(?:cat (?P<stdin>\S+) \| )?(?:\S*/)?ksvd-denoise (?P<arguments>.*?)(?: > (?P<stdout>\S+))?"
)


@dataclass
class ExampleCommand:
    """A `ksvd-denoise` command of a shell block, with its redirections."""

    arguments: list[str]
    stdin_path: str | None
    stdout_path: str | None

    @property
    def input_paths(self):
        """The piped file, or else the positional arguments before the first option."""
        if self.stdin_path:
            return [self.stdin_path]
        start = 1 if self.arguments[0] in COMMAND_GROUP.commands else 0
        return list(takewhile(lambda word: not word.startswith("-"), self.arguments[start:]))

    @property
    def output_paths(self):
        """The files and directories that the command must create."""
        paths = [value for option, value in pairwise(self.arguments) if option in OUTPUT_OPTIONS]
        return [path for path in [*paths, self.stdout_path] if path not in (None, "-")]

    def can_run_offline(self, earlier_outputs):
        """Return whether it needs no cluster, and reads only samples and `earlier_outputs`."""
        if any(word.startswith("--scheduler") for word in self.arguments):
            return False
        # A sample is recognized by its directory, so that a misspelt file name fails the test.
        return all(
            path.startswith("sample_images/") or path in earlier_outputs or is_builtin_name(path)
            for path in self.input_paths
        )


def parse_commands(shell_block):
    """Yield the `ksvd-denoise` commands of `shell_block`, and ignore those of other programs."""
    for line in shell_block.replace("\\\n", " ").splitlines():
        for command_line in line.partition(" #")[0].split("&&"):
            if match := COMMAND_PATTERN.fullmatch(command_line.strip()):
                arguments = shlex.split(match["arguments"])
                yield ExampleCommand(arguments, match["stdin"], match["stdout"])


def check_command(command, capsysbinary):
    """Run `command`, and assert that it exits with status 0 and creates its outputs."""
    capsysbinary.readouterr()  # Discards the output of earlier examples.
    if command.stdin_path:
        process = subprocess.run(
            [sys.executable, "-m", "ksvd_denoise", *command.arguments],
            input=Path(command.stdin_path).read_bytes(),
            capture_output=True,
        )
        status, stdout, stderr = process.returncode, process.stdout, process.stderr
    else:
        status = run_command(command.arguments)
        stdout, stderr = capsysbinary.readouterr()
    assert status == 0, f"{command} failed: {stderr.decode()}"
    if command.stdout_path:
        Path(command.stdout_path).write_bytes(stdout)
    for path in map(Path, command.output_paths):
        assert path.exists(), f"{command} did not create {path}"
        is_empty = not any(path.iterdir()) if path.is_dir() else path.stat().st_size == 0
        assert not is_empty, f"{command} left {path} empty"


@pytest.fixture
def cropped_samples(tmp_path, monkeypatch):
    """`sample_images/` in a temporary current directory, with the top left of each sample."""
    monkeypatch.chdir(tmp_path)
    directory = Path("sample_images")
    directory.mkdir()
    for sample_path in ROOT.glob("sample_images/*.png"):
        with Image.open(sample_path) as image:
            image.crop((0, 0, SAMPLE_SIZE, SAMPLE_SIZE)).save(directory / sample_path.name)
    return directory


@pytest.mark.parametrize("page", PAGES)
def test_documented_examples_run(page, cropped_samples, capsysbinary, monkeypatch):
    # Dask would otherwise import the directory tests/sparse as the optional package of that name.
    monkeypatch.setitem(sys.modules, "sparse", None)
    namespace = {}
    if page == "README.md":  # Its Python example assumes that these inputs exist.
        namespace["noisy"] = np.array(Image.open(cropped_samples / "noisy.png"))
        namespace["signals"] = np.random.default_rng(0).standard_normal((1000, 20))
        Image.fromarray(namespace["noisy"]).save("shot.jpg", quality=95)

    # Blocks run in page order, because they use the variables and files of earlier ones.
    earlier_outputs, example_counts = set(), Counter()
    for language, block in CODE_BLOCK_PATTERN.findall((ROOT / page).read_text(encoding="utf-8")):
        if language == "python":
            exec(compile(textwrap.dedent(block), f"<example in {page}>", "exec"), namespace)
            example_counts["python"] += 1
        elif language == "sh":
            for command in parse_commands(block):
                if command.can_run_offline(earlier_outputs):
                    check_command(command, capsysbinary)
                    earlier_outputs.update(command.output_paths)
                    example_counts["sh"] += 1

    assert example_counts >= MIN_EXAMPLE_COUNTS.get(page, Counter())
    if page == "docs/api.md":
        np.testing.assert_array_equal(namespace["same"], namespace["clean"])
        assert namespace["residuals"].std() < namespace["signals"].std()
        whole_result = namespace["fitted"].apply(namespace["noisy"])
        chunk_error = np.float32(np.load("large_clean.npy")) - whole_result
        assert namespace["chunks"].numblocks == (2, 2, 1)
        assert np.sqrt(np.mean(chunk_error**2)) < 0.5  # The documented bound
    if page == "docs/ksvd.md":
        clean = np.float32(Image.open(cropped_samples / "grey_clean.png"))
        dct, trained, adaptive = (
            np.float32(Image.open(f"{name}.png")) - clean for name in ("dct", "global", "adaptive")
        )
        assert np.linalg.norm(dct) > np.linalg.norm(trained) > np.linalg.norm(adaptive)
        is_unclipped = abs(clean - 128) < 80  # Elsewhere the command also corrects for clipping.
        example_error = np.linalg.norm((namespace["denoised"] - clean)[is_unclipped])
        assert example_error == pytest.approx(np.linalg.norm(adaptive[is_unclipped]), rel=0.03)


@pytest.mark.parametrize("page", [*PAGES, "CHANGELOG.md", "CONTRIBUTING.md"])
def test_links_name_existing_files_and_headings(page):
    page_path = ROOT / page
    for path, anchor in LINK_PATTERN.findall(page_path.read_text(encoding="utf-8")):
        target_path = page_path.parent / path if path else page_path
        assert target_path.is_file()
        if anchor:
            headings = re.findall(
                r"^#+ (.*)", target_path.read_text(encoding="utf-8"), re.MULTILINE
            )
            anchors = [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
            assert anchor in anchors
