"""Package metadata. Tool settings are in pyproject.toml, and tested versions in constraints.txt."""

import re
from pathlib import Path

from setuptools import find_packages, setup

ROOT = Path(__file__).parent

REQUIREMENTS = [
    "absl-py>=2.1",
    "beautifulsoup4>=4.13",  # Its UnicodeDammit finds the encoding of a CSV file.
    "filelock>=3.15",
    "importlib_resources",  # An undeclared dependency of tensorflow-datasets.
    "jinja2>=3.1",
    "keras>=3.15",
    "lightgbm>=4.6",
    "matplotlib>=3.9",
    "numpy>=2.3,<2.6",  # `import tensorflow` fails with TensorFlow 2.22 and NumPy 2.6.
    "pandas>=2.3",
    "pillow>=11",
    "pillow-heif>=1",
    "platformdirs>=4",
    "pyarrow>=18",
    "python-calamine>=0.3",
    "rich>=13",
    "scikit-learn>=1.7",
    "scipy>=1.16",
    # 2.22 is the first release for Python 3.14. The LiteRT export needs `tf.lite`, whose removal
    # is announced, so each minor release must be tested before it is allowed.
    "tensorflow>=2.22,<2.23",
    "tensorflow-datasets>=4.9.10",
]
EXTRAS = {
    "gpu": ["tensorflow[and-cuda]"],
    "pretrained": [
        "httpx2<2.19",  # 2.19 fails to connect if a timeout exceeds 24 days.
        "huggingface-hub",
        "keras-hub>=0.33",  # 0.32 fails to import with Keras 3.16.
        "safetensors",
        'tensorflow-text; sys_platform != "win32"',  # It has no Windows wheel. Only texts need it.
    ],
    "export": ["tf2onnx>=1.17"],
    "serve": [
        "fastapi",
        "prometheus-client",
        "python-multipart",
        "threadpoolctl",
        "uvicorn[standard]",
    ],
    "cluster": ["dask[distributed]"],
    "tensorboard": ["tensorboard"],
}
EXTRAS["dev"] = [
    *(requirement for name, extra in EXTRAS.items() if name != "gpu" for requirement in extra),
    *("ai-edge-litert", "mypy", "onnxruntime", "openpyxl", "pytest", "pytest-xdist", "ruff"),
    *("schemathesis", "sentencepiece"),
]

setup(
    name="tfcl",
    entry_points={"console_scripts": ["tfcl = tfcl.__main__:run"]},
    version=re.findall(r'__version__ = "(.+)"', (ROOT / "tfcl/__init__.py").read_text())[0],
    description="Continual learning for TensorFlow: learn new classes without the old data",
    long_description=(ROOT / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    python_requires=">=3.14",
    packages=[*find_packages(include=["tfcl", "tfcl.*"]), "tfcl.flags"],
    package_dir={"tfcl.flags": "flags"},
    package_data={
        "tfcl": ["py.typed"],
        "tfcl.flags": ["*.cfg", "datasets/*.cfg"],
        "tfcl.reporting": ["*.csv", "*.html"],
    },
    install_requires=REQUIREMENTS,
    extras_require=EXTRAS,
)
