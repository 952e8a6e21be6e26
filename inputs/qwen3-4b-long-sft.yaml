# SFT of all the weights on rows of up to 262,144 tokens, on 16 x H100. Give it your rows with --dataset_name.
objective: sft
model_name_or_path: Qwen/Qwen3-4B-Thinking-2507
output_dir: outputs/qwen3-4b-long-sft
max_length: 262144

# Eight GPUs divide each row. With tensor_parallel_size: 1 their all-to-alls stay inside a node of eight.
# Without this key, the planner chooses.
context_parallel_size: 8

learning_rate: 1.0e-5
lr_scheduler_type: cosine
warmup_ratio: 0.05
num_train_epochs: 1
global_batch_size: 8
save_minutes: 30
save_total_limit: 2
