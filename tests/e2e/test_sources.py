"""What neither the compiler nor the linker checks in the sources."""

import re

from harness import ROOT

FOLDERS = re.findall(r"src/(\w+)", re.search(r"foreach\(folder(.*?)\)", (ROOT / "CMakeLists.txt").read_text(), re.S)[1])
SOURCES = {path: path.read_text() for path in sorted(ROOT.glob("src/**/*")) if path.suffix in (".h", ".cpp")}
# The operations' structs, and the functions that make a back end, are named from everywhere.
OTHER_NAMESPACES = {"backend": {"op"}, "cpu": {""}}
FORWARD = re.compile(r"namespace [\w:]+ \{\n((class|struct) \w+;\n)+\}")


def folder_of(path):
    return path.relative_to(ROOT / "src").parts[0]


def test_every_folder_is_built():
    assert {folder_of(path) for path in SOURCES} == set(FOLDERS)


def test_a_file_includes_only_its_own_folder_and_earlier_ones():
    """All folders share one include path, so the compiler would let a header of a later one through."""
    later = [
        f"{path.relative_to(ROOT)} includes {header}"
        for path, text in SOURCES.items()
        for header in re.findall(r'^#include "(.+\.h)"', text, re.M)
        if header.split("/")[0] not in FOLDERS[: FOLDERS.index(folder_of(path)) + 1]
    ]
    assert later == []


def test_a_file_is_in_its_folders_namespace():
    strays = {}
    for path, text in SOURCES.items():
        found = set(re.findall(r"^namespace preftune(?:::(?:inline )?(\w+))?[\w:]* \{", FORWARD.sub("", text), re.M))
        if not found or found - {folder_of(path)} - OTHER_NAMESPACES.get(folder_of(path), set()):
            strays[str(path.relative_to(ROOT))] = found
    assert strays == {}
