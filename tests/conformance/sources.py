"""The source of an engine's newest wheel, and the names that it defines. Nothing is installed or imported."""

import ast
import re
import subprocess
import sys
import zipfile
from functools import cached_property

from loadtest.v4_folder import CACHE

# pip would otherwise fall back to the newest wheel that this machine can run.
ANY_LINUX = ["--python-version=3.12", *(f"--platform=manylinux_2_{glibc}_x86_64" for glibc in range(17, 45))]
FOLDER = CACHE / "engines" / "sources"


class Source:
    def __init__(self, engine):
        wheels = FOLDER / "wheels"
        pip = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:", *ANY_LINUX]
        printed = subprocess.check_output([*pip, "-d", wheels, engine], text=True)
        name = re.search(rf"(?:Saved|already downloaded) .*/({engine}-\S+\.whl)", printed)[1]
        self.engine, self.version = engine, name.split("-")[1]
        self.root = FOLDER / f"{engine}-{self.version}"
        if not self.root.exists():
            with zipfile.ZipFile(wheels / name) as wheel:
                unfinished = FOLDER / f"{engine}-unfinished"
                wheel.extractall(unfinished, [each for each in wheel.namelist() if each.endswith(".py")])
            unfinished.rename(self.root)

    @cached_property
    def texts(self):
        return [path.read_text(encoding="utf-8") for path in self.root.rglob("*.py")]

    @cached_property
    def words(self):
        return {word for text in self.texts for word in set(re.findall(r"\w+", text))}

    def has_text(self, text):
        return any(text in each for each in self.texts)

    def fields(self, pattern, class_name=None):
        """The annotated fields and the constructors' parameters of the classes in these files."""
        names = set()
        for each in self._nodes(pattern, ast.ClassDef, class_name):
            for member in each.body:
                if isinstance(member, ast.AnnAssign):
                    names.add(member.target.id)
                elif isinstance(member, ast.FunctionDef) and member.name == "__init__":
                    names |= _parameters(member)
        return names

    def parameters(self, pattern, coroutine_name):
        return set().union(*map(_parameters, self._nodes(pattern, ast.AsyncFunctionDef, coroutine_name)))

    def _nodes(self, pattern, kind, name):
        trees = (ast.parse(path.read_bytes()) for path in (self.root / self.engine).glob(pattern))
        nodes = (node for tree in trees for node in ast.walk(tree) if isinstance(node, kind))
        return [node for node in nodes if name in (None, node.name)]


def _parameters(function):
    return {each.arg for each in (*function.args.args, *function.args.kwonlyargs)}
