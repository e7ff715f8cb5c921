package offload

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/aws/aws-sdk-go-v2/service/s3/types"
	"github.com/dustin/go-humanize/english"
)

// firstResponseTimeout is for the first request of a check, which may have to get credentials too.
const firstResponseTimeout = 10 * time.Second

func (b *bucketStore) check(ctx context.Context, result *Checked) error {
	s := newTestStub()
	first, cancel := context.WithTimeout(ctx, firstResponseTimeout)
	defer cancel()
	if err := b.Put(first, s, testValue); err != nil {
		return err
	}
	unread := readBack(func(dst []byte) error { return b.Get(ctx, s, dst) })
	if err := b.Delete(ctx, []Listed{{Object: s.Object}}); err != nil {
		result.warn(fmt.Sprintf("the test object %s could not be deleted; prune needs s3:DeleteObject", *b.key(s.Object)))
	}
	if unread != nil {
		return unread
	}
	if !errors.Is(b.Get(ctx, newTestStub(), nil), ErrMissing) {
		result.warn("a missing object cannot be told from a denial, so it would stall its consumers without an error; allow s3:ListBucket")
	}
	switch lifecycle, err := b.client.GetBucketLifecycleConfiguration(ctx, &s3.GetBucketLifecycleConfigurationInput{Bucket: &b.bucket}); {
	case err == nil:
		for _, rule := range lifecycle.Rules {
			if risk := lifecycleRisk(rule, b.prefix); risk != "" {
				result.warn(risk)
			}
		}
	case codeOf(err) != "NoSuchLifecycleConfiguration" && statusOf(err) != http.StatusNotImplemented:
		result.warn("its lifecycle rules cannot be read, which takes s3:GetLifecycleConfiguration; make sure that none expires objects under the prefix")
	}
	if versioning, err := b.client.GetBucketVersioning(ctx, &s3.GetBucketVersioningInput{Bucket: &b.bucket}); err == nil && versioning.Status == types.BucketVersioningStatusEnabled {
		result.warn("it keeps versions, so what prune deletes takes space until a lifecycle rule expires noncurrent versions")
	}
	return nil
}

// lifecycleRisk says how a rule could take away an object under a prefix, if it could.
func lifecycleRisk(rule types.LifecycleRule, prefix string) string {
	filter := cmp.Or(rule.Filter, new(types.LifecycleRuleFilter))
	and := cmp.Or(filter.And, new(types.LifecycleRuleAndOperator))
	covered := aws.ToString(cmp.Or(and.Prefix, filter.Prefix, rule.Prefix)) //nolint:staticcheck // older rules still have it
	needsTag := filter.Tag != nil || len(and.Tags) > 0                      // objects have none
	if rule.Status != types.ExpirationStatusEnabled || needsTag || !strings.HasPrefix(prefix, covered) && !strings.HasPrefix(covered, prefix) {
		return ""
	}
	archives := func(t types.Transition) bool {
		return t.StorageClass == types.TransitionStorageClassGlacier || t.StorageClass == types.TransitionStorageClassDeepArchive
	}
	var does string
	switch expiration := cmp.Or(rule.Expiration, new(types.LifecycleExpiration)); {
	case aws.ToInt32(expiration.Days) > 0:
		does = "deletes objects after " + english.Plural(int(*expiration.Days), "day", "")
	case expiration.Date != nil:
		does = "deletes objects from " + expiration.Date.Format("2006-01-02")
	case slices.ContainsFunc(rule.Transitions, archives):
		does = "moves objects to an archive, where they cannot be read"
	default:
		return ""
	}
	return fmt.Sprintf("the lifecycle rule %q for the prefix %q %s, even if a stub names them; remove it, unless every topic deletes its records sooner", aws.ToString(rule.ID), covered, does)
}
