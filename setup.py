import re
from pathlib import Path

from setuptools import find_packages, setup

HERE = Path(__file__).parent
# These folders sit at the top of the checkout and are installed only under ding_llm.
NESTED = ["middleware", "policies"]

setup(
    name="ding-llm",
    version=re.findall(r'__version__ = "(.+)"', (HERE / "ding_llm/__init__.py").read_text())[0],
    description="RL post-training of language models as a chain of middleware",
    long_description=(HERE / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    keywords=["reinforcement learning", "language models", "post-training", "GRPO", "PPO", "DPO", "DI-engine"],
    classifiers=[
        "Development Status :: 3 - Alpha",
        "Intended Audience :: Science/Research",
        "Operating System :: POSIX :: Linux",
        "Programming Language :: Python :: 3.11",
        "Programming Language :: Python :: 3.12",
        "Topic :: Scientific/Engineering :: Artificial Intelligence",
        "Typing :: Typed",
    ],
    python_requires=">=3.11",
    packages=find_packages(include=["ding_llm*"])
    + [f"ding_llm.{name}" for name in find_packages(include=[f"{top}*" for top in NESTED])],
    package_dir={"ding_llm": "ding_llm"} | {f"ding_llm.{top}": top for top in NESTED},
    package_data={"ding_llm": ["py.typed"], "ding_llm.model.cpu": ["*.c", "*.h"]},
    install_requires=[
        "torch>=2.11",
        "transformers>=5.16,<6",
        "DI-toolkit>=0.3",
        "DI-treetensor>=0.5",
        "cloudpickle>=3",
        "datasets>=4",
        "easydict>=1.10",
        "filelock>=3.16",
        "gymnasium>=1.0",
        "huggingface_hub>=1",
        "jinja2>=3.1",
        "jsonschema>=4.20",
        "matplotlib>=3.8",
        "numpy>=1.26",
        "openpyxl>=3.1",
        "peft>=0.19",
        "pillow>=10",
        "psutil>=5.9",
        "pyarrow>=19",
        "pydantic>=2.7,<3",
        "pyyaml>=6",
        "referencing>=0.31",
        "rich>=13",
        "ruamel.yaml>=0.18",
        "safetensors>=0.5",
        "scipy>=1.11",
        "SQLAlchemy>=2.0.30",
        "tensorboard>=2.16",
        "tokenizers>=0.22",
        "tqdm>=4.66",
        "treevalue>=1.5",
    ],
    extras_require={
        "math": ["math-verify>=0.9"],
        "envs": ["reasoning-gym>=0.1.25", "textarena>=0.7.4"],
        "mcp": ["mcp>=1.30,<3"],
        # It holds mcp below 2.
        "openenv": ["openenv>=0.10,<0.11", "httpx>=0.28"],
        "nf4": ["bitsandbytes>=0.51"],
        "ray": ["ray>=2.61"],
        # torch's CUDA build brings it along on Linux.
        "triton": ["triton>=3.6"],
        "vllm": ["vllm>=0.32"],
        "postgres": ["psycopg[binary]>=3.2"],
        # Data-Juicer imports the last two without declaring them, and would install them by itself.
        "data-juicer": ["py-data-juicer>=1.6.1,<1.7", "aiohttp", "ray"],
        "studio": ["streamlit>=1.69", "pandas>=2", "starlette>=0.40", "uvicorn>=0.30"],
        "wandb": ["wandb>=0.32"],
        "notebook": ["ipykernel>=7", "ipython>=9", "jupyterlab>=4.4"],
        "dev": [
            "build",
            "hypothesis",
            "import-linter",
            "ipykernel",
            "mypy",
            "nbclient",
            "playwright",
            "pytest",
            "pytest-xdist",
            "ruff",
            "setuptools>=70.1",
            "trl",
            "types-PyYAML",
        ],
    },
    entry_points={"console_scripts": ["ding-llm = ding_llm.cli:main"]},
)
