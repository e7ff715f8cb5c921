package offload

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"strings"

	"github.com/aws/smithy-go"
	smithyhttp "github.com/aws/smithy-go/transport/http"

	"github.com/batchfit/batchfit/internal/observe"
)

const remedyNoResponse = "; is the server up, and AWS_ENDPOINT_URL_S3 or AWS_REGION right?"

// timeoutError hides the SDK's text, which lists the empty fields of a response that never came.
type timeoutError struct{ cause error }

func (timeoutError) Error() string   { return "no response in time" }
func (e timeoutError) Unwrap() error { return e.cause }

// codeOf returns the code in an S3 error response, or "".
func codeOf(err error) string {
	if response, ok := errors.AsType[smithy.APIError](err); ok {
		return response.ErrorCode()
	}
	return ""
}

// statusOf returns the HTTP status of an error response, or 0.
func statusOf(err error) int {
	if response, ok := errors.AsType[*smithyhttp.ResponseError](err); ok && response.Response != nil && response.Response.Response != nil {
		return response.HTTPStatusCode()
	}
	return 0
}

// explain names what failed, and the likely remedy. It returns nil for nil. A server's own message is left out, since it can
// quote an access key or a token.
func (b *bucketStore) explain(doing string, err error) error {
	if err == nil || errors.Is(err, ErrMissing) {
		return err
	}
	code, status, remedy := codeOf(err), statusOf(err), ""
	unsent, noResponse := errors.AsType[*smithyhttp.RequestSendError](err)
	switch {
	case strings.Contains(err.Error(), "get identity:"): // the SDK has no type for it
		return fmt.Errorf("%s the store's bucket %s: no AWS credentials could be had (%s); set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, or give the process a role",
			doing, b.bucket, observe.Printable(cmp.Or(code, "no source responded with any")))
	case errors.Is(err, context.DeadlineExceeded):
		err, remedy = timeoutError{err}, remedyNoResponse
	case noResponse:
		if err = unsent.Err; errors.Unwrap(err) != nil {
			err = errors.Unwrap(err) // without the URL, which differs for each object
		}
		remedy = remedyNoResponse
	case code == "NoSuchBucket":
		remedy = "; create the bucket, or check --offload"
	case code == "InvalidAccessKeyId", code == "SignatureDoesNotMatch", code == "ExpiredToken", code == "InvalidToken":
		remedy = "; check the AWS credentials"
	case code == "RequestTimeTooSkewed":
		remedy = "; set this machine's clock"
	case code == "InvalidObjectState":
		remedy = "; restore the object from its archive, and remove the lifecycle rule that moved it"
	case code == "AuthorizationHeaderMalformed", status == http.StatusMovedPermanently, status == http.StatusTemporaryRedirect:
		remedy = "; set AWS_REGION to the bucket's region"
	case status == http.StatusForbidden:
		remedy = "; allow s3:PutObject and s3:GetObject under the prefix, s3:DeleteObject for prune, and s3:ListBucket, without which S3 gives 403 for a missing key too"
	}
	if status >= http.StatusMultipleChoices {
		err = fmt.Errorf("HTTP %d %s", status, observe.Printable(cmp.Or(code, http.StatusText(status), "error")))
	}
	return fmt.Errorf("%s the store's bucket %s: %w%s", doing, b.bucket, err, remedy)
}
