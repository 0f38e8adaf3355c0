"""The kernel cache, tested on a copy of the package's `kernels/` with one small kernel."""

import ast
import os
import shutil
import subprocess
import sys
from importlib import import_module, invalidate_caches, reload
from pathlib import Path

import numba
import pytest

import ksvd_denoise
from ksvd_denoise.kernels.cache import KERNEL_PACKAGES

PACKAGE_DIRECTORY = Path(ksvd_denoise.__file__).parent
SOURCE_FILES = {
    "__init__.py": "",
    "cli/__init__.py": "",
    "sparse/__init__.py": "",
    "sparse/constants.py": "OFFSET = 100\n",
    "patches/__init__.py": "",
    "patches/callee.py": """
from {package}.kernels.jit import subroutine
from ..sparse.constants import OFFSET

@subroutine
def scale_value(value):
    return 2 * value + OFFSET
""",
    "stages/__init__.py": "",
    "stages/caller.py": """
from {package}.kernels.jit import kernel
from {package}.patches import callee

@kernel
def compute_result(value):
    return callee.scale_value(value) + 0

def make_adder(step):
    return kernel(lambda value: value + step)
""",
}
COMPILED, LOADED = "compiled", "loaded"


class Installation:
    """A minimal copy of the package, renamed so that this process can import it repeatedly."""

    def __init__(self, site_directory, name):
        self.name, self.directory = name, site_directory / name
        self.cache_directory = site_directory / "__pycache__" / "ksvd-denoise"
        files = {path: text.format(package=name) for path, text in SOURCE_FILES.items()}
        for file in "__init__.py", "jit.py", "cache.py":
            text = (PACKAGE_DIRECTORY / "kernels" / file).read_text(encoding="utf-8")
            files[f"kernels/{file}"] = text.replace("ksvd_denoise", name)
        for path, text in files.items():
            (self.directory / path).parent.mkdir(parents=True, exist_ok=True)
            (self.directory / path).write_text(text, encoding="utf-8")

    def edit_file(self, file, old, new):
        """Replace `old` by `new` in `file` and restore its timestamps, as some installers do."""
        path = self.directory / file
        before = path.stat()
        path.write_text(path.read_text().replace(old, new))
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))

    def unload_modules(self):
        """Remove the copy's modules from `sys.modules`."""
        for module in [name for name in sys.modules if name.split(".")[0] == self.name]:
            del sys.modules[module]
        invalidate_caches()

    def reimport_module(self, module="stages.caller"):
        """Import and return `module` as a new process would."""
        self.unload_modules()
        return import_module(f"{self.name}.{module}")

    def run_kernel(self, module="stages.caller"):
        """Reimport `module`, and return its kernel's result and whether it was compiled."""
        compute_result = self.reimport_module(module).compute_result
        return compute_result(1), LOADED if compute_result.stats.cache_hits else COMPILED

    def run_kernel_in_subprocess(self):
        """Do `run_kernel` in a subprocess, where LOADED means that no compiler was imported."""
        script = f"""
import sys
from {self.name}.stages.caller import compute_result
print(compute_result(1), {COMPILED!r} if "numba.np.linalg" in sys.modules else {LOADED!r})
"""
        command = [sys.executable, "-B", "-c", script]
        output = subprocess.check_output(command, cwd=self.directory.parent, text=True)
        value, origin = output.split()
        return int(value), origin


def list_entries(directory):
    """Return the paths of all cache entries under `directory`."""
    return sorted(directory.rglob("*.kernel"))


@pytest.fixture
def installation(tmp_path, monkeypatch):
    copy = Installation(tmp_path / "site", "ksvd_copy")
    monkeypatch.syspath_prepend(copy.directory.parent)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.delenv("NUMBA_CACHE_DIR", raising=False)
    # Otherwise the next compilation would reload it, and undo a test's monkeypatching.
    numba.core.config.reload_config()
    for variable in "XDG_CACHE_HOME", "LOCALAPPDATA":
        monkeypatch.setenv(variable, str(tmp_path / "user"))
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "temporary"))
    yield copy
    copy.unload_modules()


def test_change_to_a_callee_invalidates_the_caller(installation):
    assert installation.run_kernel_in_subprocess() == (102, COMPILED)
    assert installation.run_kernel_in_subprocess() == (102, LOADED)
    installation.edit_file("patches/callee.py", "2 *", "3 *")
    assert installation.run_kernel_in_subprocess() == (103, COMPILED)
    assert len(list_entries(installation.cache_directory)) == 1


def test_only_kernel_packages_are_in_the_digest(installation):
    installation.run_kernel()
    installation.edit_file("cli/__init__.py", "", "QUIET = True")
    assert installation.run_kernel() == (102, LOADED)
    installation.edit_file("sparse/constants.py", "100", "200")
    assert installation.run_kernel() == (202, COMPILED)


def test_process_that_outlives_an_upgrade_saves_no_stale_code(installation):
    installation.reimport_module("patches.callee")
    installation.edit_file("sparse/constants.py", "100", "200")
    assert import_module(f"{installation.name}.stages.caller").compute_result(1) == 102
    assert installation.run_kernel() == (202, COMPILED)


@pytest.mark.skipif(os.name == "nt", reason="st_ctime is the creation time on Windows")
@pytest.mark.parametrize("is_reloaded", [False, True], ids=["imported", "reloaded"])
def test_module_edited_while_the_process_runs_bypasses_the_cache(installation, is_reloaded):
    installation.run_kernel()
    module = installation.reimport_module("stages.caller" if is_reloaded else "patches.callee")
    installation.edit_file("stages/caller.py", "(value) + 0", "(value) + 5")
    caller = reload(module) if is_reloaded else import_module(f"{installation.name}.stages.caller")
    assert caller.compute_result(1) == 107
    installation.edit_file("stages/caller.py", "(value) + 5", "(value) + 0")
    assert installation.run_kernel() == (102, LOADED)


def test_kernel_outside_the_kernel_packages_is_not_cached(installation):
    shutil.copy(
        installation.directory / "stages/caller.py", installation.directory / "cli/caller.py"
    )
    assert [installation.run_kernel("cli.caller"), installation.run_kernel("cli.caller")] == [
        (102, COMPILED)
    ] * 2


def test_argument_types_and_closure_values_have_separate_entries(installation):
    for _ in range(2):
        caller = installation.reimport_module()
        assert [caller.compute_result(1), caller.compute_result(0.25)] == [102, 100.5]
        assert [caller.make_adder(1)(1), caller.make_adder(5)(1)] == [2, 6]
    assert len(list_entries(installation.cache_directory)) == 4


def test_entries_of_a_renamed_module_are_removed(installation):
    installation.run_kernel()
    (installation.directory / "stages/caller.py").rename(installation.directory / "stages/moved.py")
    assert installation.run_kernel("stages.moved") == (102, COMPILED)
    assert len(list_entries(installation.cache_directory)) == 1


@pytest.mark.parametrize(
    "corrupt_entry",
    [
        lambda _: b"",
        lambda entry: entry[:-99],
        lambda entry: entry.replace(b"compute_result", b"compute_output"),
    ],
    ids=["empty", "truncated", "altered"],
)
def test_corrupt_entry_is_a_miss_and_is_rewritten(installation, corrupt_entry):
    installation.run_kernel()
    [entry] = list_entries(installation.cache_directory)
    entry.write_bytes(corrupt_entry(entry.read_bytes()))
    entry.chmod(0o400)
    assert installation.run_kernel() == (102, COMPILED)
    assert installation.run_kernel() == (102, LOADED)


def test_unreadable_and_unwritable_entry_is_a_miss(installation):
    installation.run_kernel()
    [entry] = list_entries(installation.cache_directory)
    entry.unlink()
    entry.mkdir()
    assert installation.run_kernel() == (102, COMPILED)


@pytest.mark.parametrize("method_name", ["_reduce", "_rebuild"])
def test_kernels_run_if_numba_removes_a_private_method(installation, monkeypatch, method_name):
    monkeypatch.delattr(numba.core.compiler.CompileResult, method_name)
    assert [installation.run_kernel(), installation.run_kernel()] == [(102, COMPILED)] * 2


@pytest.mark.skipif(os.name == "nt", reason="needs POSIX file ownership")
def test_first_writable_directory_is_used(installation, tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "configured"))
    for name in "configured", "site/__pycache__", "user", "temporary":
        directory = tmp_path / name
        assert [installation.run_kernel(), installation.run_kernel()] == [
            (102, COMPILED),
            (102, LOADED),
        ]
        assert list_entries(tmp_path) == list_entries(directory) != []
        shutil.rmtree(directory)
        directory.touch()  # Unlike permissions, a file at this path also blocks root.
    assert installation.run_kernel() == (102, COMPILED)


@pytest.mark.skipif(os.name == "nt", reason="needs POSIX file ownership")
def test_world_writable_temporary_directory_is_not_used(installation, tmp_path):
    installation.cache_directory.parent.touch()
    (tmp_path / "user").touch()
    installation.run_kernel()
    [directory] = (tmp_path / "temporary").iterdir()
    directory.chmod(0o777)
    assert installation.run_kernel() == (102, COMPILED)


def test_no_file_is_written_inside_the_package(installation):
    before = set(installation.directory.rglob("*"))
    installation.run_kernel()
    assert list_entries(installation.cache_directory)
    assert set(installation.directory.rglob("*")) == before


def is_compiled_function(node):
    """Return whether the AST `node` defines a kernel or a subroutine."""
    decorators = map(ast.unparse, getattr(node, "decorator_list", []))
    return not {"kernel", "subroutine"}.isdisjoint(decorators)


def find_undigested_imports(tree):
    """Return the names that `tree` imports from modules of the package that the digest omits."""
    # The aliases in `arrays.types` appear only in annotations.
    allowed = (*(f"ksvd_denoise.{name}" for name in KERNEL_PACKAGES), "ksvd_denoise.arrays.types")
    return {
        alias.asname or alias.name
        for node in ast.walk(tree)
        if isinstance(node, ast.ImportFrom)
        if node.module.startswith("ksvd_denoise") and not node.module.startswith(allowed)
        for alias in node.names
    }


def test_digest_covers_every_kernel_and_the_names_it_uses():
    paths = sorted(PACKAGE_DIRECTORY.rglob("*.py"))
    trees = {path: ast.parse(path.read_bytes()) for path in paths}
    kernel_paths = [path for path in paths if any(map(is_compiled_function, ast.walk(trees[path])))]
    assert kernel_paths
    for path in kernel_paths:
        assert path.relative_to(PACKAGE_DIRECTORY).parts[0] in KERNEL_PACKAGES, path
        tree = trees[path]
        functions = filter(is_compiled_function, ast.walk(tree))
        constants = [node for node in tree.body if isinstance(node, ast.Assign | ast.AnnAssign)]
        used_names = {
            node.id
            for definition in (*functions, *constants)
            for node in ast.walk(definition)
            if isinstance(node, ast.Name)
        }
        assert not used_names & find_undigested_imports(tree), path
