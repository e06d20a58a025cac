"""The manual: `make docs`. Its source folder is the repository, so that links work in both."""

project = "pyroflow"
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
root_doc = "docs/index"
include_patterns = ["README.md", "C*.md", "docs/*.md", "docs/*.rst", "tutorials/[0-9]*.py"]
exclude_patterns = [".*", "outputs"]
html_theme, html_title = "furo", "pyroflow"

myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3
autodoc_member_order = "bysource"
autodoc_typehints = "none"
napoleon_use_ivar = True

# A tutorial runs as a notebook, and a failed assert fails the build.
nb_custom_formats = {".py": ["jupytext.reads", {"fmt": "py:percent"}]}
nb_execution_mode = "force"
nb_execution_timeout = 600
nb_execution_raise_on_error = nb_execution_show_tb = nb_merge_streams = True


def setup(app):
    def skip(app, what, name, member, skipped, options):
        """scikit-learn's own methods refer to its own manual."""
        return (getattr(member, "__module__", None) or "").startswith("sklearn") or None

    app.connect("autodoc-skip-member", skip)
