# A reward model from rankings, in fp32, on 4 x RTX 3090 with 23.5 GiB each. Give it your rankings with --dataset_name.
objective: reward
model_name_or_path: EleutherAI/pythia-1.4b
output_dir: outputs/pythia-1.4b-reward
precision: fp32
max_length: 2048
max_replies: 5
score_l2_reg: 0.001
residual_dropout: 0.01

learning_rate: 8.0e-6
adam_beta2: 0.95
adam_epsilon: 1.0e-12
max_grad_norm: 2
warmup_steps: 50
num_train_epochs: 2
global_batch_size: 16
per_device_train_batch_size: 1
eval_fraction: 0.05
eval_steps: 500
save_steps: 1000
save_total_limit: 4
