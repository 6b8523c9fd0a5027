# Two processes on the CPU, over gloo. MULTI_GPU selects the torchrun launcher, since MULTI_CPU needs MPI.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 2
mixed_precision: 'no'
main_process_ip: 127.0.0.1
