# DPO on all the weights, on 32 x H100 with 79 GiB each. Give it your pairs with --dataset_name.
objective: dpo
model_name_or_path: meta-llama/Meta-Llama-3-70B-Instruct
output_dir: outputs/llama3-70b-dpo
max_length: 4096

learning_rate: 5.0e-7
lr_scheduler_type: cosine
warmup_ratio: 0.1
num_train_epochs: 1
global_batch_size: 128
save_steps: 100
save_total_limit: 2 # Each takes 790 GiB.
