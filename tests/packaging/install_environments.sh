#!/usr/bin/env bash
# Install the working tree in the ways that users will, under build/, for test_packaging.py.
set -euo pipefail
cd "$(dirname "$0")/../.."
python=$(realpath --no-symlinks "${PYTHON:-$(command -v python3)}")
build=$PWD/build
rm -rf "$build/source" "$build/dist" "$build/environments"

# A repository of its own, so that what isn't committed yet is tested too.
mkdir -p "$build/source"
tar -c --exclude __pycache__ agent client common coordinator hooks protos pyproject.toml README.md |
  tar -xC "$build/source"
git -C "$build/source" init --quiet
git -C "$build/source" add .
git -C "$build/source" -c user.name=test -c user.email=test@localhost commit --quiet -m Test
"$python" -m pip wheel --quiet --no-deps --wheel-dir "$build/dist" "$build/source"
wheel=$(echo "$build"/dist/*.whl)

find_python() {
  for candidate in "python$1" ~/.pyenv/versions/"$1".*/bin/python "$build/python$1/bin/python"; do
    "$candidate" -c 'import ensurepip' 2>/dev/null && echo "$candidate" && return
  done
  micromamba create --quiet --yes --prefix "$build/python$1" --channel conda-forge "python=$1" pip >&2
  echo "$build/python$1/bin/python"
}

install() {
  "$2" -m venv "$build/environments/$1"
  "$build/environments/$1/bin/pip" install --quiet --disable-pip-version-check "${@:3}"
}

# Every dependency at the lowest release that we declare.
floors=$(sed -n '/^dependencies/,/^]/s/ *"\(.*\)>=\(.*\)",/\1==\2.*/p' pyproject.toml)
set -f
install oldest "$(set +f; find_python 3.10)" "$wheel" $floors
install newest "$(set +f; find_python 3.13)" "$wheel"
install git "$python" "git+file://$build/source"
