# ray up configs/clusters/aws.yaml; then `ray dashboard` on this file forwards port 8265.
cluster_name: chiscope
max_workers: 20
idle_timeout_minutes: 2
provider: {type: aws, region: us-east-1, cache_stopped_nodes: false}
auth: {ssh_user: ubuntu}
docker:
  image: registry.example.com/chiscope:latest  # built from the Dockerfile
  container_name: chiscope
head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}
    node_config:
      InstanceType: m7i.2xlarge
      BlockDeviceMappings: &disk [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 300}}]
  gpu:
    min_workers: 0
    max_workers: 16
    resources: {CPU: 16, GPU: 1, "accelerator_type:L40S": 1}
    node_config:
      InstanceType: g6e.4xlarge
      InstanceMarketOptions: &spot {MarketType: spot}
      IamInstanceProfile: &bucket_access {Name: chiscope-worker}  # yours, with access to the bucket
      BlockDeviceMappings: *disk
  cpu:  # reads corpora and sums records
    min_workers: 0
    max_workers: 4
    resources: {CPU: 16}
    node_config:
      InstanceType: m7i.4xlarge
      InstanceMarketOptions: *spot
      IamInstanceProfile: *bucket_access
      BlockDeviceMappings: *disk
setup_commands: []
head_setup_commands: []
