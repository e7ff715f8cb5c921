package offload

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/aws/ratelimit"
	"github.com/aws/aws-sdk-go-v2/aws/retry"
	awshttp "github.com/aws/aws-sdk-go-v2/aws/transport/http"
	awsconfig "github.com/aws/aws-sdk-go-v2/config"
	"github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/aws/smithy-go/logging"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sync/semaphore"

	"github.com/batchfit/batchfit/internal/stub"
)

const (
	// defaultRegion is the one that S3 servers other than AWS's expect.
	defaultRegion = "us-east-1"
	// mostTransfers keeps the buffers of HTTP and TLS within MaxBufferBytes, at less than 256 KiB for each connection.
	mostTransfers = 64
	// responseTimeout bounds the wait for a response's headers, for a caller that has no deadline.
	responseTimeout = time.Minute
)

// bucketStore keeps each object under its path in an S3 bucket.
type bucketStore struct {
	client *s3.Client
	http   *http.Client
	// prefix is empty or ends in a slash.
	bucket, prefix string
	transfers      *semaphore.Weighted
}

func openBucket(bucket, prefix string) (*bucketStore, error) {
	settings, err := awsconfig.LoadDefaultConfig(context.Background(), awsconfig.WithLogger(logging.Nop{}), awsconfig.WithHTTPClient(awshttp.NewBuildableClient()))
	if err != nil {
		return nil, fmt.Errorf("reading the AWS settings: %w", err)
	}
	b := &bucketStore{bucket: bucket, prefix: strings.TrimPrefix(prefix+"/", "/"), transfers: semaphore.NewWeighted(mostTransfers)}
	b.http = newHTTPClient(settings.HTTPClient)
	b.client = s3.NewFromConfig(settings, func(o *s3.Options) {
		o.Region, o.UsePathStyle, o.HTTPClient = cmp.Or(o.Region, defaultRegion), o.BaseEndpoint != nil, b.http
		// The stub's SHA-256 is sent with an object, and checked after reading it.
		o.RequestChecksumCalculation, o.ResponseChecksumValidation = aws.RequestChecksumCalculationWhenRequired, aws.ResponseChecksumValidationWhenRequired
		o.ContinueHeaderThresholdBytes = -1 // saves a round trip
		o.Retryer = retry.NewStandard(func(r *retry.StandardOptions) {
			r.RateLimiter = ratelimit.None
			r.Backoff = retry.BackoffDelayerFunc(func(attempt int, _ error) (time.Duration, error) {
				return time.Duration(attempt) * 50 * time.Millisecond, nil
			})
		})
	})
	return b, nil
}

// newHTTPClient has the SDK's transport, with AWS_CA_BUNDLE applied, and connections that can be closed.
func newHTTPClient(from aws.HTTPClient) *http.Client {
	buildable, ok := from.(*awshttp.BuildableClient)
	if !ok {
		buildable = awshttp.NewBuildableClient()
	}
	transport := buildable.GetTransport()
	transport.ResponseHeaderTimeout, transport.DisableCompression = responseTimeout, true
	transport.Protocols = new(http.Protocols)
	transport.Protocols.SetHTTP1(true) // HTTP/2 buffers megabytes for each stream
	return &http.Client{Transport: transport, CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }}
}

func (b *bucketStore) URI() string { return "s3://" + b.bucket + "/" + b.prefix }
func (b *bucketStore) Close()      { b.http.CloseIdleConnections() }

func (b *bucketStore) key(o stub.Object) *string { return new(b.prefix + o.Path()) }

func (b *bucketStore) Put(ctx context.Context, s *stub.Stub, value []byte) error {
	return b.explain("writing to", holding(ctx, b.transfers, func() error {
		_, err := b.client.PutObject(ctx, &s3.PutObjectInput{
			Bucket: &b.bucket, Key: b.key(s.Object), Body: bodyOf(value), ContentLength: new(int64(len(value))),
		}, signedWith(s.SHA256))
		return err
	}))
}

func (b *bucketStore) Get(ctx context.Context, s *stub.Stub, dst []byte) error {
	return b.explain("reading", holding(ctx, b.transfers, func() error {
		if len(dst) == 0 {
			head, err := b.client.HeadObject(ctx, &s3.HeadObjectInput{Bucket: &b.bucket, Key: b.key(s.Object)})
			if err == nil {
				return checkLength(head.ContentLength, s)
			} else if status := statusOf(err); status == 0 || status >= http.StatusInternalServerError {
				return err
			}
			// The response to HEAD has no body, which alone tells a missing key from a missing bucket.
		}
		object, err := b.client.GetObject(ctx, &s3.GetObjectInput{Bucket: &b.bucket, Key: b.key(s.Object)})
		if codeOf(err) == "NoSuchKey" {
			return fmt.Errorf("%w: the bucket has no such key", ErrMissing)
		} else if err != nil {
			return err
		}
		defer object.Body.Close()
		if err := checkLength(object.ContentLength, s); err != nil {
			return err
		}
		_, err = io.ReadFull(object.Body, dst)
		return err
	}))
}

func checkLength(length *int64, s *stub.Stub) error {
	switch {
	case length == nil || *length < 0:
		return errors.New("the response has no Content-Length")
	case *length != int64(s.Size):
		return wrongSize(*length, s)
	}
	return nil
}

func (b *bucketStore) List(ctx context.Context, cluster string, visit func(Listed) error) error {
	for pages := s3.NewListObjectsV2Paginator(b.client, &s3.ListObjectsV2Input{Bucket: &b.bucket, Prefix: new(b.prefix + cluster + "/")}); pages.HasMorePages(); {
		page, err := pages.NextPage(ctx)
		if err != nil {
			return b.explain("listing", err)
		}
		for _, entry := range page.Contents {
			path, inStore := strings.CutPrefix(aws.ToString(entry.Key), b.prefix)
			if object, ok := stub.ParseObject(path); ok && inStore && object.Cluster == cluster {
				if err := visit(Listed{Object: object, Size: aws.ToInt64(entry.Size), WrittenAt: aws.ToTime(entry.LastModified)}); err != nil {
					return err
				}
			}
		}
	}
	return nil
}

// Delete makes a request for each object. Servers disagree on the checksum that DeleteObjects needs, and some lack it.
func (b *bucketStore) Delete(ctx context.Context, objects []Listed) error {
	const atOnce = 16
	deleters, deleting := errgroup.WithContext(ctx)
	deleters.SetLimit(atOnce)
	for i := 0; i < len(objects) && deleting.Err() == nil; i++ {
		deleters.Go(func() error {
			_, err := b.client.DeleteObject(deleting, &s3.DeleteObjectInput{Bucket: &b.bucket, Key: b.key(objects[i].Object)})
			if codeOf(err) == "NoSuchKey" {
				return nil
			}
			return err
		})
	}
	return b.explain("deleting from", cmp.Or(deleters.Wait(), ctx.Err()))
}
