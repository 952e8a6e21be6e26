# PPO on Mixtral-8x7B in 4 bits, with a LoRA adapter and a value head. To see how it would lie on your GPUs:
#   preftune plan inputs/mixtral-qlora-ppo.yaml --ranks 2 --device_memory 45GiB
objective: ppo
model_name_or_path: mistralai/Mixtral-8x7B-Instruct-v0.1
dataset_name: inputs/demo/train.jsonl # Only its prompts are read.
reward_command: python3 inputs/brevity_reward.py
output_dir: outputs/mixtral-qlora-ppo

load_in_4bit: true
use_peft: true
lora_r: 8
lora_alpha: 16
lora_target_modules: [q_proj, v_proj]

max_prompt_length: 512
max_completion_length: 1024
temperature: 1.0 # With no top_k or top_p, which would bias the KL.

global_batch_size: 64
num_mini_batches: 4
learning_rate: 1.41e-5
adap_kl_ctrl: true
missing_eos_penalty: 1.0
logging_steps: 1
save_steps: 20
