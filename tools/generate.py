"""The committed files that derive from the tables. `scripts/generate` writes them, and a test keeps them fresh."""

from pathlib import Path

from steadylm.config.settings import DEFAULT_MODEL
from steadylm.serving.repository import repository_files
from tools.reference_page import reference_page
from tools.settings_page import settings_page


def generated_files() -> dict[str, str]:
    repository = {f"model_repository/{path}": text for path, text in repository_files({"model": DEFAULT_MODEL}).items()}
    return repository | {"docs/reference.md": reference_page(), "docs/settings.md": settings_page()}


if __name__ == "__main__":
    for name, content in generated_files().items():
        Path(name).write_text(content, encoding="utf-8")
