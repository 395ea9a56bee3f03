import re
from pathlib import Path

from setuptools import find_packages, setup

HERE = Path(__file__).parent
VERSION = re.search(r'__version__ = "(.+)"', (HERE / "fedexec/_version.py").read_text())[1]

# The build packs TFF and tensorflow-privacy (see bundling/), so what they import is listed here.
# The lower bounds leave an environment that has TensorFlow 2.14 as it is.
TFF_REQUIREMENTS = [
    "absl-py>=1.0",
    "attrs>=23.1",
    "cachetools>=5.3",
    "dm-tree>=0.1.8",
    "dp-accounting>=0.4.3,<0.7",  # 0.7 pins a typing-extensions that fails on Python 3.13.
    "googleapis-common-protos>=1.61",
    "packaging>=22",
    "portpicker>=1.6",
    # From 0.8.1 it requires tf-keras, which as a requirement of ours would replace TensorFlow 2.14.
    "tensorflow-model-optimization>=0.7.5,!=0.8.0",
    "tensorflow-probability>=0.22",
    "tqdm>=4.64",
    'typing-extensions>=4.12; python_version >= "3.12"',
]
TENSORFLOW = [
    "tensorflow>=2.14,!=2.15.*,!=2.16.*,!=2.17.*,!=2.18.*,!=2.19.*,!=2.20.*,<2.22",
    # Older Pythons stay with the packages that TFF was released for.
    *(
        f'{requirement}; python_version < "3.11"'
        for requirement in (
            "numpy<2",
            "pyarrow<22",  # Newer ones need NumPy 2.
            "tensorflow==2.14.*",
            "tensorflow-model-optimization==0.7.5",
            "tensorflow-probability==0.22.*",
        )
    ),
]

setup(
    name="fedexec",
    version=VERSION,
    description="Runs TensorFlow Federated programs on remote workers that keep their own data",
    long_description=(HERE / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    python_requires=">=3.11,<3.14",
    packages=find_packages(include=["fedexec", "fedexec.*"]),
    package_data={"": ["py.typed", "*.txt", "*.proto", "*.pyi"]},
    install_requires=[
        "cryptography>=45",
        "grpcio>=1.62,<2",
        "grpcio-health-checking>=1.62",
        "numpy>=1.25",
        "pandas>=1.5",
        "patsy>=0.5.6",
        "pillow>=9.4",
        "prometheus-client>=0.20",
        "protobuf>=7.35.1",  # The version of the protoc that wrote protocol_pb2.py.
        "psutil>=5.9",
        "pyarrow>=21",
        "pydantic>=2.9,<3",
        "scikit-learn>=1.0,<2",
        "scipy>=1.9",
        "tabulate>=0.9",
        *TENSORFLOW,
        *TFF_REQUIREMENTS,
    ],
    extras_require={
        "excel": ["python-calamine>=0.3"],
        "notebook": ["ipykernel>=6", "matplotlib>=3.6"],
        "ray": ["ray>=2.51"],
        "readstat": ["pyreadstat>=1.2.7"],
        "tff": [],  # TFF is always there. The name stays for the commands that give it.
    },
    entry_points={"console_scripts": ["fedexec = fedexec.cli.main:main"]},
)
