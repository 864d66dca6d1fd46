"""The locustfile of `injflood run`."""

from injflood import runner


class Tools(runner.ToolsUser):
    pass


class Sampling(runner.SamplingUser):
    pass


class SamplingHttp(runner.SamplingHttpUser):
    pass
