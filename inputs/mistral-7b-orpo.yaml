# ORPO on all the weights, on 4 x A6000 with 47 GiB each. Give it your pairs with --dataset_name.
objective: orpo
model_name_or_path: openchat/openchat-3.5-0106 # A tuned Mistral-7B.
output_dir: outputs/mistral-7b-orpo
max_length: 2048
max_prompt_length: 512

learning_rate: 5.0e-6
warmup_steps: 100
num_train_epochs: 1
global_batch_size: 16
per_device_train_batch_size: 4
