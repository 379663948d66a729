from pathlib import Path
from runpy import run_path

from setuptools import find_packages, setup

setup(
    name="zerolora",
    version=run_path(str(Path(__file__).with_name("launcher") / "version.py"))["VERSION"],
    description="Fast, layout-independent fine-tuning of Hugging Face models on DeepSpeed",
    long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    python_requires=">=3.11",
    packages=find_packages(include=["launcher", "launcher.*"]),
    # launcher/recipes is a link to recipes/, so that they exist once and still ship.
    package_data={"launcher": ["py.typed", "data/*.jinja", "recipes/*.json", "recipes/data/*"]},
    install_requires=[
        "torch>=2.11",
        "deepspeed==0.20.4",  # checkpoints reach into its optimizers by private names
        "transformers>=5.17",
        "datasets>=4.8",
        "loralib>=0.1.2",
        "mpi4py>=4.1",  # the first release with wheels that install without MPI
        "pydantic>=2.11",
        "filelock",
        "huggingface_hub",
        "jinja2",
        "numpy",
        "packaging",
        "psutil",
        "pyarrow",
        "pyyaml",
        "regex",
        "rich",
        "rouge-score",
        "sacrebleu",
        "safetensors",
        "typer",
        "xxhash",
    ],
    extras_require={
        "dev": [
            "bitsandbytes",
            "hypothesis",
            "import-linter",
            "mypy",
            "peft",
            "pre-commit",
            "pytest",
            "ruff",
            "trl",
            "types-PyYAML",
        ],
        "quantize": ["bitsandbytes"],
    },
    entry_points={"console_scripts": ["zerolora = launcher.cli:main"]},
)
