from tests.contract.site import CASES, Site


class SageMakerSite(Site):
    """Against the stand-in. Its jobs are spot jobs, so that they can be preempted."""

    cases = CASES - {"lease"}  # nothing reaches into a running job; only the service's time limits end it

    def __enter__(self):
        from tests.sagemaker.standin import StandIn

        self.aws = StandIn(self.folder / "aws").__enter__()
        return self

    def __exit__(self, *_):
        self.aws.__exit__()

    def cluster(self):
        return self.aws.cluster(spot=True)

    def shared_job_keys(self):
        return 'image = "python"'

    def live(self):
        return [job.name for job in self.aws.live()]

    def leftovers(self):
        return self.live() + [key for key in self.aws.objects() if "/launches/" in key]

    def unplaceable(self):
        return f"nodes = {self.aws.machines + 1}"

    def lose_a_submit_reply(self):
        self.aws.faults["CreateTrainingJob"].append("lose-reply")
        return {}

    def preempt(self, node):
        (job,) = self.aws.live()
        job.interrupt(warning=True)


SITE = SageMakerSite
