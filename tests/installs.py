"""Run the README's examples in clean environments: from a given wheel, and from a git URL."""

import re
import shutil
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
EXAMPLES = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)


def try_out(source):
    with tempfile.TemporaryDirectory() as folder:
        venv.create(folder, with_pip=True)
        python = Path(folder) / "bin" / "python"
        pip = [python, "-m", "pip", "install", "-q", "--no-compile"]
        subprocess.run([*pip, "-c", ROOT / "constraints.txt", source], check=True)
        code = "\n".join([*EXAMPLES, f"assert pf.__file__.startswith({folder!r})"])
        subprocess.run([python, "-I", "-c", code], cwd=folder, check=True)


def commit_a_copy(folder):
    """So that the URL holds the working tree, whatever has been committed."""
    skipped = shutil.ignore_patterns(".git", ".venv*", "outputs")
    shutil.copytree(ROOT, folder, ignore=skipped, dirs_exist_ok=True)
    git = ["git", "-C", folder, "-c", "user.name=pyroflow", "-c", "user.email="]
    for command in ["init", "-q"], ["add", "."], ["commit", "-qm", "Copy"]:
        subprocess.run([*git, *command], check=True)


if __name__ == "__main__":
    try_out(sys.argv[1])
    with tempfile.TemporaryDirectory() as repository:
        commit_a_copy(repository)
        try_out(f"git+file://{repository}")
