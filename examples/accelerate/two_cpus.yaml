# Two processes on the CPU, over gloo. The script must set use_cpu=True too.
# MULTI_GPU selects the torchrun launcher; MULTI_CPU would need MPI.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 2
mixed_precision: 'no'
use_cpu: true
main_process_ip: 127.0.0.1
