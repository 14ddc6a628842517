# Two pods of eight GPUs each (Kubernetes 1.31 or later). Set the image, the resources, the volume claim and the arguments.
# For N pods, set `completions`, `parallelism` and JAXTRAIN_HOSTS to N. For doctor, make the arguments `[doctor]`.
apiVersion: v1
kind: Service
metadata:
  name: jaxtrain
spec:
  # Headless: it gives pod 0 the name jaxtrain-0.jaxtrain.
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    batch.kubernetes.io/job-name: jaxtrain
---
apiVersion: batch/v1
kind: Job
metadata:
  name: jaxtrain
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  # When one pod fails the others exit too, and each is replaced this many times.
  backoffLimitPerIndex: 3
  maxFailedIndexes: 0
  podReplacementPolicy: Failed
  podFailurePolicy:
    rules:
      # Bad input, or a run that diverged.
      - action: FailJob
        onExitCodes: {containerName: jaxtrain, operator: In, values: [2, 3]}
      # An eviction: every pod saved and stopped, so it costs no restart.
      - action: Ignore
        onExitCodes: {containerName: jaxtrain, operator: In, values: [143]}
      - action: Ignore
        onPodConditions: [{type: DisruptionTarget, status: "True"}]
  template:
    spec:
      subdomain: jaxtrain
      restartPolicy: Never
      # Time to finish a step and write a checkpoint.
      terminationGracePeriodSeconds: 300
      # Otherwise the launcher is process 1, which would have to reap every orphan.
      shareProcessNamespace: true
      automountServiceAccountToken: false
      enableServiceLinks: false
      containers:
        - name: jaxtrain
          image: registry.example.com/jaxtrain:0.1.0
          # One process for each of the pod's GPUs.
          command: [/launch/local.sh, "8"]
          args: [--mesh, "dp=-1,tp=8", --out, /shared/runs/first, cluster.startup_timeout_s=900]
          env:
            - {name: JAXTRAIN_COORDINATOR, value: "jaxtrain-0.jaxtrain:29500"}
            - {name: JAXTRAIN_HOSTS, value: "2"}
            - name: JAXTRAIN_HOST_RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            - {name: JAXTRAIN_CACHE, value: /shared/cache}
          resources:
            # These are the requests too, so a node under pressure evicts other pods first. Take most of a node.
            limits:
              cpu: 64
              # train.offload pins up to 64 GiB for each GPU, and a save copies the GPUs' state beside that.
              memory: 1536Gi
              nvidia.com/gpu: 8
              # Without it NCCL uses TCP. Its name is the cluster's: see `kubectl describe node`.
              rdma/rdma_shared_device_a: 1
          securityContext:
            # RDMA pins memory.
            capabilities: {add: [IPC_LOCK]}
          volumeMounts:
            - {name: shared, mountPath: /shared}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        # Every pod writes its part of a checkpoint, so the claim must be ReadWriteMany.
        - name: shared
          persistentVolumeClaim: {claimName: jaxtrain-shared}
        # NCCL needs more shared memory than a container's default 64 MiB.
        - name: shm
          emptyDir: {medium: Memory}
