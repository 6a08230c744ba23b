"""SageMaker on loopback, for real boto3 to talk to. moto serves S3 and CloudWatch at the same address."""

from tests.sagemaker.standin.server import ROLE, StandIn

__all__ = ["ROLE", "StandIn"]
