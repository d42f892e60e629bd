"""Times one workload in eager PyTorch. Usage: torch_eager.py NAME [--seconds S]"""

import measure
import torch_large
import torch_research
import torch_wiring
import torch_workloads

if __name__ == "__main__":
    modules = [torch_workloads, torch_research, torch_wiring, torch_large]
    measure.main("torch-eager", {name: make for module in modules for name, make in module.WORKLOADS.items()})
