"""An installed prefix, and what the programs say of themselves."""

import re
import shlex
import shutil

import pytest

from harness import BIN, ROOT, execute, the_error

BUILD = BIN.parent
PROGRAMS = ("preftune", "preftune-merge")


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """Installed in one place, and moved to another."""
    folder = tmp_path_factory.mktemp("installed")
    # With a component named, the manifest of the user's own installation stays as it is.
    execute(["cmake", "--install", BUILD, "--prefix", folder / "first", "--component", "Unspecified"])
    return (folder / "first").rename(folder / "a moved prefix")


def facts_of(program):
    first, *lines = execute([program, "--version"]).stdout.splitlines()
    assert first == "preftune 0.1.0"
    return dict(line.split(": ", 1) for line in lines)


def test_a_moved_prefix_trains_stops_resumes_and_merges(prefix):
    assert "and merged" in execute([ROOT / "tools/check-install", "--prefix", prefix]).stderr
    modules = [[file.name for file in sorted(folder.glob("lib/preftune/*"))] for folder in (prefix, BUILD)]
    assert modules[0] == modules[1]


def test_both_programs_describe_the_build():
    trainer, merger = (facts_of(BIN / program) for program in PROGRAMS)
    assert re.fullmatch(r"[0-9a-f]{12}(-dirty)?|unknown", trainer["commit"])
    assert (trainer["CUDA architectures"] != "none") == (BUILD / "lib/preftune/cuda.so").exists()
    assert ("Arrow" in trainer["built with"]) == (BUILD / "lib/preftune/arrow.so").exists()
    for library in ("MPI", "oneDNN", "HDF5", "libcurl", "OpenSSL", "PCRE2", "utf8proc", "zlib", "zstd"):
        assert re.search(r"\d+\.\d+", trainer[library])
    assert merger == {name: value for name, value in trainer.items() if name not in ("MPI", "oneDNN")}


def test_the_merge_tool_loads_neither_mpi_nor_onednn():
    libraries = execute(["ldd", BIN / "preftune-merge"]).stdout
    assert not re.search("libmpi|libdnnl", libraries), "one of its libraries has come to link MPI or oneDNN"


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_the_commit_is_read_from_a_clone_or_an_archive_and_rewritten_only_when_it_changes(tmp_path):
    source, output = tmp_path / "source", tmp_path / "facts"
    shutil.copytree(ROOT / "src/version", source)
    script = source / "stamp_commit.cmake"
    script.write_text(re.sub(r'"[0-9a-f]{40}"', '"$Format:%H$"', script.read_text()))  # ROOT may be an archive.
    (tmp_path / "facts.in").write_text("@commit@")

    def stamp(folder):
        execute(["cmake", f"-Dsource={folder}", f"-Doutput={output}", "-P", folder / script.name])
        return output.read_text().strip()

    def git(*words):
        return execute(["git", "-C", source, "-c", "user.name=test", "-c", "user.email=", *words]).stdout

    assert stamp(source) == "unknown"
    git("init")
    git("add", ".")
    git("commit", "-m", "first")
    commit = git("rev-parse", "HEAD")[:12]
    assert stamp(source) == commit
    written = output.stat().st_mtime_ns
    assert (stamp(source), output.stat().st_mtime_ns) == (commit, written)
    (source / "version.h").write_text("")
    assert stamp(source) == f"{commit}-dirty"
    git("archive", "-o", tmp_path / "source.tar", "HEAD")
    execute(["tar", "-C", tmp_path, "--one-top-level=unpacked", "-xf", tmp_path / "source.tar"])
    assert stamp(tmp_path / "unpacked") == commit


@pytest.mark.parametrize("variable", ["PMI_SIZE", "OMPI_COMM_WORLD_SIZE"])
def test_the_launcher_of_another_mpi_is_refused(variable):
    done = execute(["env", f"{variable}=2", BIN / "preftune", "train"], status=2)
    assert "belongs to another MPI" in the_error(done)


@pytest.fixture(scope="module")
def complete(prefix):
    """What bash is offered for the last of some words."""
    script = prefix / "script.bash"
    loader = shlex.quote(str(prefix / "share/bash-completion/completions/preftune-merge"))
    script.write_text(execute(["bash", "-c", f". {loader} && declare -f && complete -p preftune-merge"]).stdout)

    def offers(*words):
        call = 'COMP_WORDS=("$@") COMP_CWORD=$(($# - 1)); _preftune "$1"; echo "${COMPREPLY[*]}"'
        return execute(["bash", "-c", f". ./{script.name}; {call}", "bash", *words], cwd=prefix).stdout.split()

    return offers


def test_bash_completes_each_command_with_the_flags_that_its_help_lists(complete):
    commands = re.findall(r"^  preftune (\w+)", execute([BIN / "preftune", "--help"]).stdout, re.MULTILINE)
    assert {"train", "doctor"} < set(commands) < set(complete("preftune", ""))
    for program, *command in [["preftune", name] for name in commands] + [["preftune-merge"]]:
        listed = re.findall(r"^  (--\w+) <", execute([BIN / program, *command, "--help"]).stdout, re.MULTILINE)
        assert set(complete(program, *command, "--")) - {"--help", "--version"} == set(listed)


def test_bash_completes_values(complete):
    assert complete("preftune", "tr") == ["train"]
    assert complete("preftune", "train", "--objective", "o") == ["orpo"]
    assert complete("preftune", "train", "--save-dtype", "=", "bf") == ["bf16"]
    assert complete("preftune", "train", "--overwrite_output_dir", "=") == ["true", "false"]
    assert complete("/somewhere/preftune-merge", "--merge_base", "q") == ["quantized"]
    assert complete("preftune", "train", "--loss_type", "dap") == ["dapo"]
    assert complete("preftune", "train", "--learning_rate", "") == complete("preftune", "train", "a") == []
