from tests.gpu import simulated

if simulated.is_wanted() and not simulated.unsupported_reason():  # before anything imports torch
    simulated.install()
