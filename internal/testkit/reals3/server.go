// Package reals3 starts a real S3 server, MinIO, on loopback for tests.
package reals3

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/aws/aws-sdk-go-v2/credentials"
	"github.com/aws/aws-sdk-go-v2/service/s3"

	"github.com/batchfit/batchfit/internal/testkit/realkafka"
)

// The server's made-up keys, and its region.
const (
	AccessKey = "testkey"
	SecretKey = "testsecret123"
	Region    = "us-east-1"
)

// Server is a running MinIO. Its Process can be stopped and restarted.
type Server struct {
	realkafka.Process
	// Endpoint is http://127.0.0.1:PORT.
	Endpoint string
	// Client talks straight to the server.
	Client *s3.Client

	dir string
}

// Start starts a server and waits until it serves requests.
func Start() (*Server, error) {
	program, err := find()
	if err != nil {
		return nil, err
	}
	dir, err := os.MkdirTemp("", "batchfit-s3")
	if err != nil {
		return nil, err
	}
	address := realkafka.FreeAddress(0)
	s := &Server{Endpoint: "http://" + address, dir: dir, Process: realkafka.Process{Address: address, LogFile: filepath.Join(dir, "minio.log"), Args: []string{
		"env", "MINIO_ROOT_USER=" + AccessKey, "MINIO_ROOT_PASSWORD=" + SecretKey, "MINIO_SITE_REGION=" + Region, "MINIO_UPDATE=off", "MINIO_CALLHOME_ENABLE=off", "MINIO_BROWSER=off",
		program, "server", filepath.Join(dir, "data"), "--certs-dir", filepath.Join(dir, "certs"), "--address", address, "--console-address", realkafka.FreeAddress(0),
	}}}
	s.Client = s3.New(s3.Options{Region: Region, BaseEndpoint: &s.Endpoint, UsePathStyle: true, RetryMaxAttempts: 1, Credentials: credentials.NewStaticCredentialsProvider(AccessKey, SecretKey, "")})
	if err := s.Restart(os.Kill); err != nil {
		s.Close()
		return nil, fmt.Errorf("starting MinIO: %w", err)
	}
	return s, nil
}

// find looks on the PATH, and then where .ci/run installs it.
func find() (string, error) {
	if program, err := exec.LookPath("minio"); err == nil {
		return program, nil
	}
	cache, err := realkafka.CacheDir()
	if err != nil {
		return "", err
	}
	program, err := exec.LookPath(filepath.Join(cache, "minio", "bin", "minio"))
	if err != nil {
		return "", fmt.Errorf("MinIO is not installed; run micromamba create -p %s -c conda-forge minio-server", filepath.Join(cache, "minio"))
	}
	return program, nil
}

// Restart stops the server if it runs, starts it, and waits until it serves requests. It opens its port before it does.
func (s *Server) Restart(signal os.Signal) error {
	err := s.Process.Restart(signal)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	for ; ctx.Err() == nil; time.Sleep(20 * time.Millisecond) {
		if _, err = s.Client.ListBuckets(ctx, new(s3.ListBucketsInput)); err == nil {
			return nil
		}
	}
	return fmt.Errorf("%w\n%s", err, s.Output(2000))
}

// MakeBucket creates a bucket.
func (s *Server) MakeBucket(ctx context.Context, name string) error {
	_, err := s.Client.CreateBucket(ctx, &s3.CreateBucketInput{Bucket: &name})
	return err
}

// Env returns the variables, as NAME=VALUE, that point AWS's SDK at this server.
func (s *Server) Env() []string { return Env(s.Endpoint) }

// Setenv sets them for a test, which then cannot be parallel.
func (s *Server) Setenv(t testing.TB) { Setenv(t, s.Endpoint) }

// Env returns the variables that point AWS's SDK at an endpoint with the made-up keys, and keep it from the user's own
// settings and from any metadata address.
func Env(endpoint string) []string {
	return []string{
		"AWS_ENDPOINT_URL_S3=" + endpoint, "AWS_REGION=" + Region, "AWS_ACCESS_KEY_ID=" + AccessKey, "AWS_SECRET_ACCESS_KEY=" + SecretKey, "AWS_SESSION_TOKEN=",
		"AWS_EC2_METADATA_DISABLED=true", "AWS_IGNORE_CONFIGURED_ENDPOINT_URLS=false", "AWS_PROFILE=", "AWS_CONFIG_FILE=" + os.DevNull, "AWS_SHARED_CREDENTIALS_FILE=" + os.DevNull,
	}
}

// Setenv sets those variables for a test.
func Setenv(t testing.TB, endpoint string) {
	for _, variable := range Env(endpoint) {
		name, value, _ := strings.Cut(variable, "=")
		t.Setenv(name, value)
	}
}

// Close kills the server and removes its data.
func (s *Server) Close() {
	s.Stop(os.Kill)
	_ = os.RemoveAll(s.dir)
}
