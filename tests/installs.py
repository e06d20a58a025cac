"""Install each given wheel or URL into a clean environment, and run the README's examples there."""

import re
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
EXAMPLES = "\n".join(
    re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
)

if __name__ == "__main__":
    for source in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as folder:
            venv.create(folder, with_pip=True)
            python = Path(folder) / "bin" / "python"
            pip = [python, "-m", "pip", "install", "-q", "--no-compile"]
            subprocess.run([*pip, "-c", ROOT / "constraints.txt", source], check=True)
            inside = f"assert pf.__file__.startswith({folder!r})"
            subprocess.run([python, "-I", "-c", f"{EXAMPLES}\n{inside}"], cwd=folder, check=True)
