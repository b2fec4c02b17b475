"""What `build --target` takes, with the machine of each as compilers name it."""

MACHINES = {"x86-64": "x86_64", "x86-64-v3": "x86_64", "x86-64-v4": "x86_64", "aarch64": "aarch64"}
