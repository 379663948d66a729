from pathlib import Path
from runpy import run_path

from setuptools import find_packages, setup

EXTRAS = {
    "quantize": ["bitsandbytes"],
    "tensorboard": ["tensorboard>=2.18"],
    "wandb": ["wandb>=0.22"],
    "mlflow": ["mlflow-skinny>=3"],
}

setup(
    name="zerolora",
    version=run_path(str(Path(__file__).with_name("launcher") / "version.py"))["VERSION"],
    description="Fast, layout-independent fine-tuning of Hugging Face models on DeepSpeed",
    long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    python_requires=">=3.11",
    packages=find_packages(include=["launcher", "launcher.*"]),
    # launcher/recipes and launcher/ds_configs are links, so that they exist once and still ship.
    package_data={"launcher": ["py.typed", "*/*.jinja", "recipes/*.json", "recipes/data/*", "ds_configs/*.json"]},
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
        "plotly>=6",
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
            *(requirement for requirements in EXTRAS.values() for requirement in requirements),
            *("alembic", "flask", "flask-cors", "sqlalchemy"),  # MLflow's server, without all that `mlflow` brings
            "hypothesis",
            "import-linter",
            "jsonschema",
            "mypy",
            "peft",
            "pre-commit",
            "pytest",
            "ruff",
            "selenium",
            "triton; sys_platform == 'linux'",  # its interpreter runs the GPU kernels on a CPU
            "trl",
            "types-PyYAML",
        ],
        **EXTRAS,
    },
    entry_points={"console_scripts": ["zerolora = launcher.cli:main"]},
)
