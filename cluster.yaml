# A Ray cluster on AWS for Sweepwright: `ray up cluster.yaml`, from the root of a clone. See docs/cluster.md.
# It is checked against Ray's schema, and has not been launched. Fill in each REPLACE first.
cluster_name: sweepwright
auth_mode: token
max_workers: 4
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # no trials here
    node_config:
      InstanceType: m6i.xlarge
      # A Deep Learning Base AMI for Ubuntu 24.04, in your region.
      ImageId: &image ami-REPLACE
      # Give a group of your own, since Ray's would open SSH to the world. It should admit all traffic
      # from itself, SSH from your address, and nothing else.
      SecurityGroupIds: &groups [sg-REPLACE]
      # A profile that may use your bucket, start and end instances, and pass them the workers' role.
      IamInstanceProfile: {Name: REPLACE}
      BlockDeviceMappings: &disks
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 200, VolumeType: gp3, Encrypted: true}}
  gpu:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 8, GPU: 1}
    node_config:
      InstanceType: g6.2xlarge  # one L4 of 24 GB
      InstanceMarketOptions: {MarketType: spot}
      ImageId: *image
      SecurityGroupIds: *groups
      BlockDeviceMappings: *disks
      # A profile that may read and write your bucket.
      IamInstanceProfile: {Name: REPLACE}

file_mounts:
  ~/constraints.txt: constraints.txt

# Only the libraries: Sweepwright itself comes with each job.
setup_commands:
  - test -d ~/venv || (sudo apt-get update && sudo apt-get install -y python3-venv && python3 -m venv ~/venv)
  - grep -q venv/bin ~/.bashrc || echo 'export PATH="$HOME/venv/bin:$PATH"' >> ~/.bashrc
  - ~/venv/bin/pip install -r ~/constraints.txt
head_setup_commands:
  - ~/venv/bin/pip install boto3
worker_setup_commands: []

# MLflow and the jobs API listen on the head's loopback, and are reached through SSH.
head_start_ray_commands:
  - >-
    curl -sf http://127.0.0.1:5000/health ||
    (MLFLOW_DISABLE_TELEMETRY=true MLFLOW_SERVER_ENABLE_JOB_EXECUTION=false
    setsid mlflow server --host 127.0.0.1 --port 5000 --workers 1
    --backend-store-uri sqlite:///$HOME/mlflow.db --artifacts-destination $HOME/mlartifacts
    < /dev/null >> ~/mlflow.log 2>&1 &)
  - ray stop
  - >-
    ulimit -n 65536; ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379
