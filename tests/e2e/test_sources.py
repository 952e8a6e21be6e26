"""What neither the compiler nor the linker checks in the sources."""

import re
from collections import defaultdict

from harness import ROOT

DEFINITION = re.compile(r"(?:struct|class|enum class|enum) (\w+)( final)?( :.*)? \{")


def public_types(path):
    """The types that a file defines directly in a named namespace."""
    namespaces = []
    for line in path.read_text().splitlines():
        if opened := re.fullmatch(r"namespace ?([\w:]*) \{", line):
            namespaces.append(opened[1])
        elif line.startswith("}  // namespace"):
            namespaces.pop()
        elif (defined := DEFINITION.match(line)) and all(namespaces):
            yield "::".join([*namespaces, defined[1]])


def test_no_two_types_share_a_name():
    """The linker would silently keep one type's inline code, such as a vector's growth, for both."""
    homes = defaultdict(list)
    for path in [*ROOT.glob("src/**/*.h"), *ROOT.glob("src/**/*.cpp")]:
        for name in public_types(path):
            homes[name].append(str(path.relative_to(ROOT)))
    assert "preftune::Tensor" in homes
    assert {name: paths for name, paths in homes.items() if len(paths) > 1} == {}
