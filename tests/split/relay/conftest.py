import pytest


@pytest.fixture(params=["here-worker", "here-here", "worker-here", "worker-worker"])
def devices(request, worker, second_worker):
    first, second = request.param.split("-")
    return ["cpu" if first == "here" else second_worker, "cpu" if second == "here" else worker]


@pytest.fixture(params=["saved", "inputs"])
def send(request):
    return request.param
