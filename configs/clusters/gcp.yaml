# ray up configs/clusters/gcp.yaml; then `ray dashboard` on this file forwards port 8265.
cluster_name: chiscope
max_workers: 20
idle_timeout_minutes: 2
provider:
  type: gcp
  region: us-central1
  availability_zone: us-central1-a
  project_id: my-project
auth: {ssh_user: ubuntu}
docker:
  image: registry.example.com/chiscope:latest  # built from the Dockerfile
  container_name: chiscope
head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}
    node_config:
      machineType: n2-standard-8
      disks: &disk
        - boot: true
          autoDelete: true
          type: PERSISTENT
          initializeParams:
            diskSizeGb: 300
            # Any image with Docker and NVIDIA's driver.
            sourceImage: projects/my-project/global/images/family/docker-nvidia
  gpu:
    min_workers: 0
    max_workers: 16
    resources: {CPU: 12, GPU: 1, "accelerator_type:A100": 1}
    node_config:
      machineType: a2-ultragpu-1g
      disks: *disk
      scheduling: &spot {provisioningModel: SPOT, onHostMaintenance: TERMINATE}
      serviceAccounts: &bucket_access
        - email: ray-autoscaler-sa-v1@my-project.iam.gserviceaccount.com
          scopes: [https://www.googleapis.com/auth/cloud-platform]
  cpu:  # reads corpora and sums records
    min_workers: 0
    max_workers: 4
    resources: {CPU: 16}
    node_config:
      machineType: n2-standard-16
      disks: *disk
      scheduling: *spot
      serviceAccounts: *bucket_access
setup_commands: []
head_setup_commands: []
