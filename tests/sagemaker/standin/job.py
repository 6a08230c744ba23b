"""The life of one training job, on a thread of its own."""

import io
import itertools
import os
import tarfile
import threading
import time

from tests.sagemaker.standin.container import IMAGES, Container, split_uri

_networks = itertools.count()


class Job(threading.Thread):
    def __init__(self, service, request):
        super().__init__(daemon=True)
        self.service, self.request = service, request
        self.name = request["TrainingJobName"]
        self.size = request["ResourceConfig"]["InstanceCount"]
        self.folder = service.folder / self.name
        self.starts = 0
        self.has_machines = False
        self.containers = []
        self._interruption = None
        self._stopped_as = None
        self.description = {
            **{key: request[key] for key in ("TrainingJobName", "StoppingCondition", "Environment") if key in request},
            "TrainingJobArn": f"arn:aws:sagemaker:us-east-1:123456789012:training-job/{self.name}",
            "TrainingJobStatus": "InProgress",
            "CreationTime": time.time(),
            "SecondaryStatusTransitions": [],
        }
        self._move("Starting", "Starting the training job")

    @property
    def status(self):
        return self.description["TrainingJobStatus"]

    @property
    def live(self):
        return self.status in ("InProgress", "Stopping")

    def stop(self, secondary="Stopped"):
        with self.service.lock:
            if self.status == "InProgress":
                self._stopped_as = secondary
                self._move("Stopping", "Stopping the training job", TrainingJobStatus="Stopping")

    def interrupt(self, *, warning):
        """Take its spot machines back. It starts again once `service.spot_returns` is set."""
        assert self.request.get("EnableManagedSpotTraining")
        self._interruption = "warned" if warning else "sudden"

    def run(self):
        failure = "InternalServerError: the stand-in broke"
        try:
            failure = self._live()
        finally:
            self._end(failure)

    def _live(self):
        """Returns the reason for a failure."""
        while self._get_machines():
            if self.service.failures:
                return self.service.failures.pop(0)
            if self.request["AlgorithmSpecification"]["TrainingImage"] not in IMAGES:
                return "ClientError: Cannot pull algorithm container. The image does not exist."
            if not self._download():
                break
            failure = self._train()
            if not self._interruption:
                self._upload()
                return failure
            self._interruption, self.has_machines = None, False
            self._move("Interrupted", "Training job interrupted")
            self._until(self.service.spot_returns.is_set)
        return None

    def _get_machines(self):
        if self._stopped_as or not self.service.allot(self):
            self._move("Pending", "Training job waiting for capacity")
            if not self._until(lambda: self.service.allot(self)):
                return False
        self._move("Pending", "Preparing the instances for training")
        return True

    def _download(self):
        self._move("Downloading", "Downloading input data", TrainingStartTime=time.time())
        self.starts += 1
        # Loopback addresses stand for the hosts' names, so that each job can listen on the same port.
        network = f"127.{1 + os.getpid() % 250}.{next(_networks) % 250}"
        hosts = [f"{network}.{number}" for number in range(1, self.size + 1)]
        self.containers = [Container(self, number, hosts) for number in range(1, self.size + 1)]
        self._move("Training", "Downloading the training image")
        return self._until(self.service.images_arrive.is_set)

    def _train(self):
        self._move("Training", "Training image download completed. Training in progress.")
        for container in self.containers:
            container.start()
        limit = time.monotonic() + self.request.get("StoppingCondition", {}).get("MaxRuntimeInSeconds", 86400)
        self._until(lambda: self._exited() or self._interruption or time.monotonic() > limit)
        if time.monotonic() > limit:
            self.stop("MaxRuntimeExceeded")
        failed = [container for container in self.containers if container.process.poll()]
        if self._stopped_as or self._interruption == "warned":
            self._terminate()
        for container in self.containers:  # one host's failure kills the others, unwarned
            container.remove()
        return failed[0].failure() if failed else None

    def _exited(self):
        codes = [container.process.poll() for container in self.containers]
        return any(codes) or None not in codes

    def _terminate(self):
        for container in self.containers:
            container.process.terminate()
        asked = time.monotonic()
        while any(container.process.poll() is None for container in self.containers):
            if time.monotonic() > asked + self.service.kill_wait:
                break
            time.sleep(0.02)

    def _upload(self):
        self._move("Uploading", "Uploading generated training model")
        packed = io.BytesIO()
        with tarfile.open(fileobj=packed, mode="w:gz") as archive:
            for container in self.containers:
                for path in (container.base / "output/data").iterdir():
                    archive.add(path, path.name)
            empty = not archive.getnames()
        if not empty:
            bucket, prefix = split_uri(self.request["OutputDataConfig"]["S3OutputPath"])
            key = f"{prefix.rstrip('/')}/{self.name}/output/output.tar.gz"
            self.service.s3.put_object(Bucket=bucket, Key=key, Body=packed.getvalue())

    def _end(self, failure):
        if self._stopped_as:
            time.sleep(self.service.stop_delay)
        with self.service.lock:
            status = "Stopped" if self._stopped_as else "Failed" if failure else "Completed"
            reason = {"FailureReason": failure[:1024]} if status == "Failed" else {}
            self.has_machines = False
            self._move(self._stopped_as or status, "", TrainingJobStatus=status, TrainingEndTime=time.time(), **reason)

    def _until(self, condition):
        """False if it was stopped first."""
        while not self._stopped_as:
            if condition():
                return True
            time.sleep(0.02)
        return False

    def _move(self, secondary, message, **fields):
        with self.service.lock:
            if self.status == "Stopping" and "TrainingJobStatus" not in fields:
                return
            now = time.time()
            steps = self.description["SecondaryStatusTransitions"]
            if steps and steps[-1]["Status"] == secondary:  # a transition keeps only its last message
                steps = steps[:-1]
            steps = [*steps, {"Status": secondary, "StatusMessage": message, "StartTime": now}]
            changes = {"SecondaryStatus": secondary, "SecondaryStatusTransitions": steps, "LastModifiedTime": now}
            self.description = {**self.description, **changes, **fields}
