# What tools/demo trains: answer first, briefly, and stop. The data set is tiny, so the learning rate is high.
objective: orpo
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_name: inputs/demo/train.jsonl
eval_dataset_name: inputs/demo/held-out.jsonl
output_dir: outputs/demo

beta: 1.0
learning_rate: 1.0e-4
lr_scheduler_type: linear
warmup_steps: 2
num_train_epochs: 2
global_batch_size: 16
max_length: 512

logging_steps: 1
save_strategy: "no"
