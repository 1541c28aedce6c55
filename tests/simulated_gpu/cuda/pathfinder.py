import types


def load_nvidia_dynamic_lib(name):
    return types.SimpleNamespace(abs_path=f"lib{name}.so")
