"""No keys at all, so that any task can be named."""


def get_config():
    return {}
