"""SageMaker training jobs. An attempt goes in through S3, and its agents answer through CloudWatch."""

from outrider.backends.sagemaker.backend import SageMakerBackend

__all__ = ["SageMakerBackend"]
