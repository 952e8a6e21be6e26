# DPO on a chat model. The reference is the model before step 1: its scores are computed once, and no copy is kept.
objective: dpo
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_name: inputs/demo/train.jsonl
eval_dataset_name: inputs/demo/held-out.jsonl
output_dir: outputs/dpo

beta: 0.1 # Higher stays closer to the reference.
learning_rate: 1.0e-6
lr_scheduler_type: cosine
warmup_steps: 2
num_train_epochs: 2
global_batch_size: 32
max_length: 1024

logging_steps: 1
eval_strategy: epoch
save_steps: 100
