# Completion for preftune and preftune-merge. The program writes it from its option table.
# shellcheck shell=bash
eval "$("$(dirname "$(realpath "${BASH_SOURCE[0]}")")/../../../bin/preftune" completion)"
