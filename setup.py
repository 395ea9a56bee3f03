import re
from pathlib import Path

from setuptools import find_packages, setup

HERE = Path(__file__).parent
VERSION = re.search(r'__version__ = "(.+)"', (HERE / "fedexec/_version.py").read_text())[1]

# TFF pins a jaxlib that can no longer be installed. So its requirements are repeated here, and
# TFF itself is installed with --no-deps.
TFF_REQUIREMENTS = [
    "attrs~=23.1",
    "cachetools~=5.3",
    "dm-tree==0.1.8",
    "dp-accounting==0.4.3",
    "google-vizier==0.1.11",
    "googleapis-common-protos==1.61.0",
    "jax==0.4.14",
    "jaxlib>=0.4.13,<=0.4.14",
    "portpicker~=1.6",
    "scipy>=1.9.3,<1.12",
    "tensorflow-model-optimization==0.7.5",
    "tensorflow-privacy==0.9.0",
    "tqdm~=4.64",
]

setup(
    name="fedexec",
    version=VERSION,
    description="Runs TensorFlow Federated programs on remote workers that keep their own data",
    long_description=(HERE / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    python_requires=">=3.9,<3.12",
    packages=find_packages(include=["fedexec", "fedexec.*"]),
    package_data={"": ["py.typed", "*.txt", "*.proto", "*.pyi"]},
    install_requires=[
        "absl-py~=1.0",
        "charset-normalizer>=3.3",
        "cryptography>=42",
        "grpcio>=1.62,<2",
        "grpcio-health-checking~=1.62.0",
        "numpy~=1.25",
        "pandas>=1.5",
        "pillow>=9.4",
        "prometheus-client>=0.20",
        "protobuf>=4.25,<5",
        "psutil>=5.9",
        "pyarrow>=21,<22",  # The last for Python 3.9. The newest also need NumPy 2.
        "scikit-learn>=1.0,<2",
        "tensorflow==2.14.*",
        *TFF_REQUIREMENTS,
    ],
    extras_require={
        "excel": ["python-calamine>=0.3"],
        "notebook": ["ipykernel>=6", "matplotlib>=3.6"],
        "ray": ["ray~=2.52.0"],
        "tff": ["tensorflow-federated==0.87.0"],
    },
    entry_points={"console_scripts": ["fedexec = fedexec.cli.main:main"]},
)
